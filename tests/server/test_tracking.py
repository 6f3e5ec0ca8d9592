import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import umbel
from tests.support.runs import CLIENT_DP, UMBEL, simulate, write_experiment
from umbel.server.folder import RunFolder


def test_tensorboard_gets_the_public_figures_across_a_resume():
    folder = simulate(CLIENT_DP | {"tracking.tensorboard": True}).folder
    metrics = umbel.resume(folder, overrides={"rounds": 5}).metrics
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == set(metrics[0]) - {"round", "seconds", "clock"}
    assert {each.step: each.value for each in events.Scalars("epsilon")} == pytest.approx(
        {m["round"]: m["epsilon"] for m in metrics}
    )


def test_wandb_keeps_one_id_across_a_resume_and_gets_the_model_only_on_request(monkeypatch, tmp_path):
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    folder = simulate({"tracking.wandb": "trial"}).folder
    (first,) = folder.rglob("*.wandb")
    before = first.read_bytes()
    umbel.resume(folder, overrides={"rounds": 4, "tracking.upload_model": True})
    logs = sorted(folder.rglob("*.wandb"))
    assert {log.stem for log in logs} == {f"run-{RunFolder(folder).status()['id']}"}
    assert (b"test_accuracy" in before, b"batch_size" in before) == (True, True)
    assert [b"model.safetensors" in content for content in (before, logs[-1].read_bytes())] == [False, True]


def test_a_tracker_that_fails_never_stops_training(monkeypatch, caplog):
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    result = simulate({"tracking.tensorboard": True, "tracking.wandb": "no/such#project"})
    assert len(result.metrics) == 3
    assert [record.args[0] for record in caplog.records if "goes on" in record.msg] == ["Wandb", "TensorBoard"]


def test_neither_is_even_imported_by_default():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *UMBEL[1:], "simulate", write_experiment()], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, imported & {"torch", "wandb", "tensorboard"}) == (0, {"torch"})


def test_wandb_is_given_a_limit_for_its_last_upload(monkeypatch):
    import wandb

    runs, start = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(start(**options)) or runs[-1])
    simulate({"tracking.wandb": "trial", "rounds": 1})
    assert 0 < runs[0].settings.finish_timeout <= 300
