import json
import struct
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import umbel
from tests.support.errors import logged
from tests.support.runs import CLIENT_DP, simulate
from umbel.common.config.schema import Config
from umbel.server.folder import RunFolder
from umbel.server.tracking import sent_settings


def test_tensorboard_gets_the_public_figures_across_a_resume():
    folder = simulate(CLIENT_DP | {"tracking.tensorboard": True}).folder
    metrics = umbel.resume(folder, overrides={"rounds": 5}).metrics
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == set(metrics[0]) - {"round", "seconds", "clock"}
    assert {each.step: each.value for each in events.Scalars("epsilon")} == pytest.approx(
        {m["round"]: m["epsilon"] for m in metrics}
    )


def test_tensorboard_shows_a_round_once_that_a_killed_run_had_logged_past_its_checkpoint():
    folder = simulate({"tracking.tensorboard": True, "rounds": 2}).folder
    checkpoint = RunFolder(folder).checkpoint_path
    earlier = checkpoint.read_bytes()
    umbel.resume(folder, overrides={"rounds": 3})
    checkpoint.write_bytes(earlier)
    umbel.resume(folder, overrides={"rounds": 4})
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("test_accuracy")] == [1, 2, 3, 4]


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


def uploads(log):
    """Return the records of an offline run's log, which is a header and then frames in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pieces, records = log.read_bytes(), 7, b"", []
    while position < len(content):
        if (left := -position % 32768) < 7:
            position += left
        _, size, kind = struct.unpack_from("<IHB", content, position)
        pieces += content[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def test_wandb_gets_nothing_of_the_machine_and_no_path(monkeypatch, tmp_path):
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    folder = simulate({"tracking.wandb": "trial"}).folder
    (log,) = folder.rglob("*.wandb")
    records = uploads(log)
    kinds = {record.WhichOneof("record_type") for record in records}
    assert kinds == {"header", "run", "telemetry", "history", "summary", "exit"}
    (run,) = (record.run for record in records if record.HasField("run"))
    told = {field.name for field, _ in run.ListFields()}
    assert told <= {"run_id", "project", "config", "display_name", "start_time", "telemetry", "resume", "segment_id"}
    assert "/" not in "".join(item.value_json for item in run.config.update)
    assert not list(Path(log.parent, "files").iterdir())


def test_the_settings_for_wandb_hold_no_path_and_nothing_from_the_data():
    task = {
        "name": "tabular",
        "path": "plant",
        "pretrained": "/home/plant/model",
        "classes": ["plant"],
        "categories": {"ward": ["plant"]},
        "statistics": [{"name": "plant", "mean": 1234.5}],
        "means": [1234.5],
        "scale": 1234.5,
        "hidden": [8, 4],
        "model": "mlp",
    }
    clients = {"partition": "mine:split", "options": {"lists": [{"file": "~/plant.csv"}], "alpha": 0.3}}
    config = Config(task=task, clients=clients, start_from="plant", import_path="plant", from_data=["task.scale"])
    sent = sent_settings(config)
    assert ("plant" in json.dumps(sent), "1234" in json.dumps(sent)) == (False, False)
    assert (sent["task"]["hidden"], sent["task"]["model"], sent["clients"]["options"]["alpha"]) == ([8, 4], "mlp", 0.3)


def test_a_tracker_that_fails_never_stops_training(monkeypatch, caplog):
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    result = simulate({"tracking.tensorboard": True, "tracking.wandb": "no/such#project"})
    assert len(result.metrics) == 3
    assert [message.split()[0] for message in logged(caplog, "tracker-failed")] == ["Wandb", "TensorBoard"]


def test_wandb_is_given_a_limit_for_its_last_upload(monkeypatch):
    import wandb

    runs, start = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(start(**options)) or runs[-1])
    simulate({"tracking.wandb": "trial", "rounds": 1})
    assert 0 < runs[0].settings.finish_timeout <= 300
