"""Umbel as an ordinary Flower app, by the commands in docs/flower.md."""

from pathlib import Path

import pytest
import torch

from tests.support.federation import GATED, Federation
from tests.support.runs import lines, simulate, wait_for, weights, write_experiment
from umbel.deployment.processes import free_ports
from umbel.transport.flower.fleet import installed_transport
from umbel.transport.ray_cluster import private_home

pytestmark = pytest.mark.slow
CHANGES = GATED | {"clients.count": 1, "rounds": 2, "uplink.codec": "topk"}


@pytest.mark.parametrize("runtime", ["supernode", "simulation"])
def test_flwr_run_gives_the_simulations_weights(runtime, tmp_path):
    federation = Federation(tmp_path / "federation", ["site-0"])
    Path("flwr").mkdir()
    Path("flwr/config.toml").write_text(
        f'[superlink.here]\naddress = "127.0.0.1:{federation.control_port}"\ninsecure = true\n'
    )
    environment = {"FLWR_HOME": tmp_path / "flwr", **private_home(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment["RAY_ADDRESS"] = "local"  # or Flower joins the last cluster that was started here, even a dead one

    def start(name, *command):
        return federation.start(name, *command, program=[], environment=environment)

    fleet_port = federation.port if installed_transport() == "grpc" else federation.control_port
    fleet, file = f"127.0.0.1:{fleet_port}", tmp_path / write_experiment(CHANGES)
    run = [
        "flwr",
        "run",
        federation.coordinator / "app",
        "here",
        "--stream",
        "-c",
        f"out='{tmp_path}/run' experiment='{file}'",
    ]
    with federation.children:
        mode = ["--simulation"] if runtime == "simulation" else []
        if runtime == "supernode" and installed_transport() == "grpc":
            mode = ["--fleet-api-address", fleet]
        start("link", "flower-superlink", "--insecure", "--port", federation.control_port, *mode)
        wait_for(lambda: "Uvicorn running" in federation.log("link").read_text())
        if runtime == "simulation":
            run += ["--federation-config", "num-supernodes=1 client-resources-num-cpus=1"]
        else:
            site = f"site='{federation.folder('site-0')}/site.toml'"
            start(
                "node",
                "flower-supernode",
                "--insecure",
                "--superlink",
                fleet,
                "--port",
                *free_ports(1),
                "--node-config",
                site,
            )
        start("run", *run).wait(300)
    assert len(lines("run/metrics.jsonl")) == 2, federation.log("run").read_text()
    torch.testing.assert_close(weights("run"), weights(simulate(CHANGES).folder), atol=1e-4, rtol=0)
