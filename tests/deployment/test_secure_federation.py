"""Secure aggregation among four real sites, with kills at each step. The tests run in order."""

import sys

import pytest
import torch

import umbel
from tests.support.errors import raises
from tests.support.federation import GATED, Federation
from tests.support.runs import ROOT, blobs, cli, lines, simulate, simulate_through, wait_for, weights
from tests.support.secure import SECURE
from tests.support.tasks import Blobs
from umbel.common.wire.frames import Action

pytestmark = pytest.mark.slow

NAMES = [f"site-{number}" for number in range(4)]
RUN = {"clients.count": 4, "rounds": 2, "uplink.codec": "random-k", "uplink.fraction": 0.5}
MASKED = RUN | SECURE | {"secure_aggregation.bits": 32}


def start_mortal(federation, name):
    program = [sys.executable, "-m", "tests.support.mortal"]
    federation.start(name, "site", federation.folder(name), program=program, environment={"PYTHONPATH": ROOT})


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    federation = Federation(tmp_path_factory.mktemp("federation"), NAMES)
    with federation.children:
        federation.serve()
        for name in NAMES:
            start_mortal(federation, name)
        wait_for(lambda: all(federation.states().get(name) == "online" for name in NAMES))
        yield federation


def test_running_sites_take_up_a_roster_and_then_send_nothing_in_the_clear(federation, tmp_path):
    identities = [f"--identity={cli('site', '--identity', federation.folder(name)).stdout}" for name in NAMES]
    fingerprint = cli("provision", federation.root, *identities).stdout.split()[-1]
    for name in NAMES:
        federation.edit(name, {"policy.secure_aggregation": True, "policy.roster_path": "../../roster.toml"})
    assert fingerprint in "".join(cli("site", "--check", federation.folder("site-0")).stderr.split())
    federation.submit(RUN, tmp_path / "run")
    federation.ends_with(0)
    assert "secure aggregation is turned on" in " ".join(federation.log("submit").read_text().split())
    sent = lines(federation.folder("site-0") / "state/sent.jsonl")
    assert {line["masked"] for line in sent if line["action"] == "train"} == {True}


def test_a_users_query_needs_each_sites_consent_and_is_then_masked_and_resumes(federation, tmp_path):
    query = "tests.support.input_mean:InputMean"
    experiment = blobs(GATED | {"clients.count": 4, "rounds": 1, "query.name": query})
    with raises("run-failed", "allow.queries", kind=umbel.RunError):
        umbel.submit(experiment, coordinator=federation.coordinator, out=tmp_path / "run")
    for name in NAMES:
        federation.edit(name, {"allow.queries": [query]})
    result = umbel.submit(coordinator=federation.coordinator, resume=tmp_path / "run")
    result = umbel.submit(coordinator=federation.coordinator, resume=result.folder, overrides={"rounds": 2})
    mean = float(Blobs().load("train").examples.tensors[0].double().mean())
    assert [line["query_mean"] for line in result.metrics] == pytest.approx([mean] * 2, abs=1e-6)
    assert [line["query_answers"] for line in result.metrics] == [4, 8]
    sent = lines(federation.folder("site-0") / "state/sent.jsonl")
    assert {line["masked"] for line in sent if line["action"] == "train"} == {True}


@pytest.mark.long
def test_a_server_that_is_killed_while_it_unmasks_loses_no_finished_round(federation, tmp_path):
    (stall := federation.folder("site-0") / "stall-UNMASK-2").touch()
    federation.submit(MASKED, out := tmp_path / "run")
    wait_for((federation.folder("site-0") / "stalling").exists)
    federation.kill("serve", "flwr-serverapp")
    finished = lines(out / "metrics.jsonl")
    stall.unlink()
    federation.ends_with(0)
    assert (len(finished), lines(out / "metrics.jsonl")[0]) == (1, finished[0])
    torch.testing.assert_close(weights(out), weights(simulate(GATED | RUN).folder), atol=1e-4, rtol=0)
    assert "masks off either" in (out / "report.html").read_text()


@pytest.mark.parametrize(
    "step", [Action.ROUND_KEYS, Action.TRAIN, Action.AGREE, Action.UNMASK], ids=lambda step: step.name
)
def test_a_site_that_is_killed_at_any_step_costs_no_round(federation, tmp_path, step):
    if federation.processes["site-1"].poll() is not None:
        start_mortal(federation, "site-1")
        wait_for(lambda: reconnected(federation))
    federation.connected = connection_time(federation)
    (federation.folder("site-1") / f"die-{step.name}-2").touch()
    federation.submit(MASKED | {"strategy.deadline": 12}, out := tmp_path / "run")
    federation.ends_with(0)
    assert federation.processes["site-1"].poll() == -9
    counted = step in (Action.AGREE, Action.UNMASK)
    assert [line["clients"] for line in lines(out / "metrics.jsonl")] == [4, 3 + counted]
    clear = simulate_through(lambda *at: at[2] if counted or at[:2] != ("site-1", 2) else b"", GATED | RUN)
    torch.testing.assert_close(weights(out), weights(clear.path), atol=1e-4, rtol=0)


def connection_time(federation):
    return next(site["connected"] for site in umbel.status(federation.coordinator)["sites"] if site["name"] == "site-1")


def reconnected(federation):
    return connection_time(federation) != federation.connected
