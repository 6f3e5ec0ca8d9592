"""In a simulation, an exception in the user's code stops the run."""

import json
from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.hospitals import Server, write_hospital
from tests.support.runs import CLIENT_DP, FEDBUFF, PROVIDER_DP, QUAFL, blobs, cli, simulate, write_experiment
from tests.support.tasks import SECRET, Blobs
from umbel.common.wire.frames import Status
from umbel.tasks.image import ImageTask
from umbel.transport.ray_cluster import ray_session

BUG = {"task.raising_groups": [5]}
FORK = {"simulation.engine": "fork", "simulation.workers": 2}


def assert_stops(changes, caplog):
    with pytest.raises(umbel.RunError) as stopped:
        simulate(changes, out="run")
    assert (type(stopped.value.__cause__), SECRET in str(stopped.value.__cause__)) == (ValueError, True)
    assert "in loss" in caplog.text
    assert json.loads(Path("run/run.json").read_text())["state"] == "failed"


@pytest.mark.parametrize(
    "changes", [{}, FORK, FEDBUFF | {"rounds": 9}, QUAFL | {"rounds": 30}], ids=["local", "fork", "fedbuff", "quafl"]
)
def test_a_bug_at_one_site_stops_the_run_and_shows_its_traceback(changes, caplog):
    assert_stops(BUG | changes, caplog)


def test_so_does_one_in_a_stack(caplog):
    assert_stops(BUG | {"task.name": "tests.support.tasks:Stackable"}, caplog)


@pytest.mark.slow
def test_so_does_one_on_ray(caplog):
    with ray_session(None):
        assert_stops(BUG | {"simulation.engine": "ray"}, caplog)


@pytest.mark.parametrize("privacy", [CLIENT_DP, PROVIDER_DP | {"privacy.sample_rate": 1.0}], ids=["client", "provider"])
def test_so_does_one_under_privacy_and_the_folder_keeps_none_of_its_words(privacy, caplog):
    assert_stops(BUG | privacy, caplog)
    assert not any(SECRET.encode() in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_a_real_site_goes_on_and_only_its_log_tells_of_a_providers_bug(caplog, monkeypatch):
    def loss(*_):
        raise ValueError(SECRET)

    server = Server(write_hospital("north"), {"privacy.sample_rate": 1.0})
    monkeypatch.setattr(ImageTask, "loss", loss)
    assert (server.join().status, server.train().status) == (Status.OK, Status.OK)
    assert caplog.text.count("adds zero") == 1
    assert ("in loss" in caplog.text, "ValueError" in caplog.text, SECRET in caplog.text) == (True, True, False)


@pytest.mark.parametrize("method", ["build_model", "load", "batch", "score"])
def test_any_method_of_the_task_can_be_the_cause(method, monkeypatch):
    monkeypatch.setattr(Blobs, method, lambda *_, **__: 1 / 0)
    with pytest.raises(umbel.RunError) as stopped:
        simulate()
    assert isinstance(stopped.value.__cause__, ZeroDivisionError)


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_an_exception_that_cannot_be_pickled_still_arrives_from_a_worker(monkeypatch, caplog):
    def loss(*_):
        raise Odd("this", "that")

    monkeypatch.setattr(Blobs, "loss", loss)
    with raises("exception", "Odd: this and that"):
        simulate(FORK)
    assert "in loss" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"task.nan_groups": [5]},
        {
            "faults.share": 0.34,
            "faults.scale": 1e12,
            "train.lr": 1e6,
            "uplink.codec": "qsgd",
            "strategy.aggregate": "median",
            "strategy.quorum": 0,
        },
    ],
    ids=["divergence", "faults"],
)
def test_divergence_and_simulated_faults_stop_nothing(changes):
    assert len(simulate(changes).metrics) == 3


def test_a_sweep_marks_the_run_failed_and_goes_on(caplog):
    rows = umbel.sweep(
        blobs(), grid={"task.raising_groups": [[5], []], "task.dtype": ["float32", "nonsense"]}, out="sweep"
    )
    assert [row["failed"] for row in rows] == [1, 1, 0, 1]
    assert caplog.text.count("An exception has stopped the run") == 3


def test_the_command_shows_the_traceback_and_exits_with_1():
    ended = cli("simulate", write_experiment(BUG))
    assert (ended.returncode, ended.stderr.count("Traceback"), "in loss" in ended.stderr) == (1, 1, True)
