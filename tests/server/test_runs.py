import resource
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.runs import (
    PROVIDER_DP,
    ROOT,
    UMBEL,
    blobs,
    lines,
    same_bits,
    simulate,
    simulate_through,
    traffic,
    untimed,
    wait_for,
    weights,
    write_experiment,
)
from umbel.server.folder import RunFolder

# Every kind of state that a run can have.
STATEFUL = {
    "task.model": "tied",
    "clients.per_round": 2,
    "clients.holdout": 0.2,
    "uplink.codec": "topk",
    "uplink.fraction": 0.2,
    "downlink.codec": "qsgd",
    "downlink.error_feedback": True,
    "train.momentum": 0.5,
    "train.keep_optimizer": True,
    "strategy.momentum": 0.5,
    "evaluate.sites": True,
    "evaluate.snapshots": [2],
}


def assert_same_run(folder, other):
    for name in ("model.safetensors", "best.safetensors", "snapshots/round-2.safetensors"):
        assert same_bits(weights(folder, name), weights(other, name))
    assert untimed(lines(folder / "metrics.jsonl")) == untimed(lines(other / "metrics.jsonl"))
    assert traffic(folder) == traffic(other)


def test_the_run_folder_has_what_the_format_says():
    result = simulate({"evaluate.every": 2}, out="run")
    names = {"config.toml", "metrics.jsonl", "traffic.csv", "model.safetensors", "checkpoint", "report.html"}
    assert names <= {path.name for path in Path("run").iterdir()}
    assert tomllib.loads(Path("run/config.toml").read_text())["format"] == 2
    assert [(line["round"], "test_accuracy" in line) for line in result.metrics] == [(1, False), (2, True), (3, True)]
    assert result.metrics[-1]["clock"] == pytest.approx(sum(line["seconds"] for line in result.metrics), abs=1e-4)
    assert list(traffic("run")[0]) == ["round", "sender", "receiver", "bytes"]
    assert sum(int(row["bytes"]) for row in traffic("run")) == sum(
        m["bytes_up"] + m["bytes_down"] for m in result.metrics
    )
    assert same_bits(weights(umbel.simulate("run/config.toml").folder), weights("run"))


def test_the_best_model_is_picked_on_validation_and_snapshots_are_that_rounds():
    changes = {"train.lr": 3.0, "evaluate.validation": 0.25, "evaluate.best": "val_loss"}
    result = simulate(changes | {"rounds": 8, "evaluate.snapshots": [3]})
    best = min(result.metrics, key=lambda line: line["val_loss"])
    assert result.best["round"] == best["round"] < 8
    assert umbel.evaluate(result.folder, best=True)["test_loss"] == best["test_loss"]
    assert umbel.evaluate(result.folder)["test_loss"] == result.metrics[-1]["test_loss"]
    assert same_bits(weights(result.folder, "snapshots/round-3.safetensors"), weights(simulate(changes).folder))


def test_sites_can_be_the_only_judges():
    result = simulate({"evaluate.central": False, "evaluate.sites": True, "clients.holdout": 0.4, "rounds": 6})
    assert "test_accuracy" not in result.metrics[-1]
    assert result.metrics[-1]["site_test_accuracy"] > 0.75
    assert result.best["figure"] == "site_val_accuracy"


def test_a_folder_in_use_is_never_overwritten():
    simulate(out="run")
    Path("notes").mkdir()
    Path("notes/thesis.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for out, code, named in (
        ("run", "out-holds-run", "umbel resume"),
        ("notes", "out-not-empty", "notes"),
        ("notes/thesis.txt", "out-not-empty", "thesis.txt"),
    ):
        with raises(code, named, kind=umbel.UsageError):
            simulate({"seed": 1}, out=out)
    for key, value, code in (("train.lr", 1.0, "setting-changed"), ("rounds", 2, "rounds-already-run")):
        with raises(code, key, kind=umbel.UsageError):
            umbel.resume("run", overrides={key: value})
    with RunFolder.open(Path("run")).locked(), raises("folder-in-use"):
        umbel.resume("run")
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"task.width": 5}, "wrong-model"),
        ({"task.model": "frozen"}, "other-frozen-weights"),
        ({"task.model": "tied"}, "wrong-model"),
    ],
)
def test_saved_weights_of_another_model_are_refused(changes, code):
    with raises(code):
        simulate(changes | {"start_from": str(simulate().folder)})


def test_a_longer_resume_equals_a_longer_run():
    short = simulate(STATEFUL)
    assert_same_run(
        umbel.resume(short.folder, overrides={"rounds": 6}).folder, simulate(STATEFUL | {"rounds": 6}).folder
    )


KILLED_RUNS = """
import os, signal, sys
import dp_accounting, umbel, umbel.api.runs

for limit in range(1, 1000, int(sys.argv[1])):  # a child for each moment at which something reaches the disk
    if not (child := os.fork()):
        calls, fsync = iter(range(1, 1000)), os.fsync
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == limit else fsync(file)
        umbel.simulate("experiment.toml", out=f"killed/{limit}")
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(status)
"""
PRIVATE = {**STATEFUL, **PROVIDER_DP, "task.model": "mlp", "train.keep_optimizer": False, "privacy.seeded": True}


OVERLAPPED = {"rounds": 5, "strategy.momentum": 0.5, "evaluate.every": 4, "evaluate.snapshots": [2]}


@pytest.mark.parametrize(
    ("changes", "stride"),
    [
        pytest.param(STATEFUL, 1, id="stateful", marks=pytest.mark.slow),
        pytest.param(PRIVATE, 4, id="private", marks=pytest.mark.slow),
        pytest.param(OVERLAPPED, 3, id="overlapped"),
    ],
)
def test_sigkill_at_every_write_resumes_to_the_same_bits(changes, stride, monkeypatch):
    changes = {"rounds": 2} | changes
    untouched = umbel.simulate(write_experiment(changes)).folder
    subprocess.run(
        [sys.executable, "-c", KILLED_RUNS, str(stride)],
        check=True,
        env={"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
    )
    monkeypatch.setattr("umbel.server.ending.write_report", lambda *arguments: None)
    killed = list(Path("killed").iterdir())
    assert len(killed) > 15
    for folder in killed:
        if (folder / "config.toml").exists():
            umbel.resume(folder)
        else:  # killed before the run existed
            umbel.simulate("experiment.toml", out=folder)
        assert_same_run(folder, untouched)


def test_the_command_killed_in_mid_run_resumes_to_the_same_bits():
    file = write_experiment(STATEFUL | {"rounds": 40})
    with subprocess.Popen([*UMBEL, "simulate", file, "--out", "run"], stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: len(lines("run/metrics.jsonl")) >= 4)
        process.kill()
    assert len(lines("run/metrics.jsonl")) < 40
    assert_same_run(umbel.resume("run").folder, umbel.simulate(file).folder)


def test_a_full_disk_stops_the_run_with_its_checkpoint_whole():
    changes = {"task.width": 2000, "rounds": 2}
    simulate(changes, out="run")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def fill(record, rounds):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    try:
        with raises("disk-failed", "round 3", kind=umbel.RunError):
            umbel.resume("run", overrides={"rounds": 5}, on_round=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert same_bits(weights(umbel.resume("run").folder), weights(simulate(changes | {"rounds": 5}).folder))


@pytest.mark.parametrize(("asked", "state"), [(True, "interrupted"), (False, "failed")])
def test_an_error_that_follows_a_request_to_stop_is_no_failure(asked, state):
    run = RunFolder(Path("run"))

    def lose_the_link(record, rounds):
        if asked:
            run.note_interrupt()
        raise RuntimeError("the link is gone")

    with pytest.raises(RuntimeError):
        umbel.simulate(blobs(), out="run", on_round=lose_the_link)
    assert (run.status()["state"], "link is gone" in run.status()["message"]) == (state, not asked)
    asked = False
    with pytest.raises(RuntimeError):
        umbel.resume("run", on_round=lose_the_link)
    assert run.status()["state"] == "failed"


def test_a_reply_lost_to_a_stop_blames_no_site_and_leaves_no_short_round():
    def spoil(site, number, raw):
        if (site, number) != ("site-1", 2):
            return raw
        RunFolder(*Path("runs").iterdir()).note_interrupt()
        return b"lost"

    with raises("interrupted"):
        simulate_through(spoil)
    run = RunFolder(*Path("runs").iterdir())
    assert (run.status()["state"], [event.kind for event in run.events()]) == ("interrupted", ["joined"])
    assert same_bits(weights(umbel.resume(run.path).folder), weights(simulate().folder))


def test_names_stay_text_in_the_report_and_the_traffic_file(monkeypatch):
    from tests.support.tasks import Blobs

    load = Blobs.load
    names = {"clinic 0": "=<script>x", "clinic 1": "b", "clinic 2": "c"}
    monkeypatch.setattr(
        Blobs,
        "load",
        lambda self, split: umbel.Data((data := load(self, split)).examples, sites=[names[n] for n in data.sites]),
    )
    folder = simulate({"clients.partition": "natural", "task.nan_groups": [0]}).folder
    assert "=&lt;script&gt;x" in (folder / "report.html").read_text()
    assert "'=<script>x" in {row["receiver"] for row in traffic(folder)}
