"""The move from gRPC to HTTPS and back, by the steps in docs/flower.md. `make test-newest-flower-long` runs it."""

import subprocess
import time
import tomllib

import pytest
import tomli_w
import torch

import umbel
from tests.support.errors import raises
from tests.support.federation import GATED, Federation
from tests.support.runs import ROOT, lines, simulate, wait_for, weights, write_experiment
from umbel.transport.flower.fleet import INSTALL_COMMANDS, installed_transport

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.skipif(installed_transport() != "https", reason="needs a Flower that speaks HTTPS"),
]
PINNED = [ROOT / ".venv/bin/python", "-m", "umbel"]  # Umbel on Flower 1.39


def test_a_federation_moves_in_the_middle_of_a_run_and_can_move_back(tmp_path):
    federation = Federation(tmp_path / "federation", ["site-0"])
    site = federation.folder("site-0")
    changes, out = GATED | {"clients.count": 1, "rounds": 4}, tmp_path / "run"

    def set_coordinator(transport):
        path = federation.coordinator / "coordinator.toml"
        path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | {"transport": transport}))

    def serve_pinned():
        federation.start("serve", "serve", federation.coordinator, program=PINNED)
        wait_for(lambda: "Serving" in federation.log("serve").read_text())

    with federation.children:
        set_coordinator("grpc")
        serve_pinned()
        with raises("transport-mismatch", INSTALL_COMMANDS["grpc"]):  # a site that has moved too early
            umbel.site(site, check=True)
        federation.edit("site-0", {"connection.transport": "grpc"})
        federation.start("site-0", "site", site, program=PINNED)
        file = write_experiment(changes)
        submit = federation.start(
            "submit", "submit", file, "--coordinator", federation.coordinator, "--out", out, program=PINNED
        )
        finished = wait_for(lambda: lines(out / "metrics.jsonl"))
        federation.hold("site-0")
        submit.kill()
        federation.children.stop(federation.processes["site-0"], federation.processes["serve"])
        federation.release("site-0")
        assert len(lines(out / "metrics.jsonl")) < changes["rounds"]

        set_coordinator("https")
        federation.serve()
        late = subprocess.run([*PINNED, "site", "--check", site], capture_output=True, text=True)
        assert (late.returncode, "==1.42" in late.stderr) == (2, True), late.stderr
        federation.edit("site-0", {"connection.transport": "https"})
        federation.start("site-0", "site", site)
        wait_for(lambda: umbel.status(federation.coordinator)["runs"][-1]["state"] == "finished" or time.sleep(1), 300)
        assert lines(out / "metrics.jsonl")[: len(finished)] == finished
        torch.testing.assert_close(weights(out), weights(simulate(changes).folder), atol=1e-4, rtol=0)
        federation.children.stop(federation.processes["site-0"], federation.processes["serve"])

        set_coordinator("grpc")
        assert federation.start("serve", "serve", federation.coordinator, program=PINNED).wait(180) != 0
        assert "superlink.db*" in federation.log("serve").read_text()
        for path in federation.coordinator.glob("state/superlink.db*"):
            path.rename(tmp_path / path.name)
        serve_pinned()
        assert federation.states() == {"site-0": "never connected"}
