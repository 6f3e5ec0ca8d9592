"""A run's guarantee says what its sites enforce, and names all that escaped it."""

import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import umbel
from tests.support.hospitals import IMAGES, STRICT, edit, submit, write_hospital
from tests.support.runs import CLIENT_DP, PROVIDER_DP, lines, simulate, write_experiment
from tests.support.tasks import Blobs
from umbel.tasks.image import ImageTask

TIMED = STRICT | {"reply_seconds": 0.6, "load_seconds": 1.0, "max_providers": 8}


def guarantee(run):
    return " ".join(run.status()["guarantee"])


def test_it_holds_against_the_server_only_if_every_site_enforces_a_budget():
    north, south = write_hospital("north"), write_hospital("south", {})
    alone, both = guarantee(submit([north])), guarantee(submit([north, south]))
    assert "It holds against the server" in alone
    assert "at most epsilon 50" in alone
    assert "It holds against a server that follows the protocol" in both
    assert "at south, no policy is known" in both
    assert "It holds against a server that follows the protocol" in simulate(PROVIDER_DP).guarantee


def test_a_policy_that_is_loosened_in_mid_run_withdraws_the_claim_for_good():
    file = write_hospital("north")
    run = submit([file], on_round=lambda *_: edit(file, {"policy.epsilon": None, "policy.unit": "none"}))
    edit(file, {"policy": STRICT})
    assert "at north, no policy is known" in guarantee(submit([file], {"rounds": 3}, resume=run.path))


def test_it_names_timing_unless_every_site_bounds_it(monkeypatch, caplog):
    monkeypatch.setattr("time.monotonic", lambda: 0.0)  # so that a busy machine overruns nothing
    monkeypatch.setattr("umbel.client.policy.timing.time.sleep", lambda _: None)
    north = write_hospital("north", TIMED)
    assert "Timing" not in guarantee(submit([north]))
    assert "timing" not in caplog.text
    both = guarantee(submit([north, write_hospital("south")]))
    assert "Timing is not covered at south:" in both
    assert "Against someone who knows the sample, epsilon is" in both
    assert "the timing of this site's replies" in caplog.text


def test_it_protects_nobody_where_providers_are_random_groups():
    file = write_hospital("north", {}, task={"path": "data", "providers": 4, **IMAGES})
    assert "No guarantee holds for any person or record at north" in guarantee(submit([file]))


def test_a_site_that_paid_twice_for_an_instruction_raises_the_runs_epsilon(monkeypatch):
    file = write_hospital("north")
    run = submit([file], {"rounds": 1})
    shutil.copytree(run.path / "checkpoint", "checkpoint")
    submit([file], {"rounds": 2}, resume=run.path)
    shutil.copy("checkpoint/server.safetensors", run.path / "checkpoint")  # as if the server had crashed in round 2
    shutil.rmtree("north/state/runs")
    submit([file], {"rounds": 2}, resume=run.path)
    paid = umbel.privacy(sample_rate=0.5, rounds=3, delta=1e-5, noise_multiplier=1.0)["epsilon"]
    assert (len(lines("north/state/ledger.jsonl")), run.metrics()[-1]["epsilon"]) == (3, paid)
    assert not [name for name in run.metrics()[-1] if name.startswith("train_")]


class Centred(Blobs):
    mean: float | None = None

    def resolved(self):
        return self if self.mean is not None else self.model_copy(update={"mean": 49.625})


@pytest.mark.parametrize("privacy", [CLIENT_DP, PROVIDER_DP], ids=["client", "provider"])
def test_it_names_the_settings_that_came_from_the_data_after_a_resume_and_a_rerun_too(privacy):
    changes = privacy | {"task.name": f"{__name__}:Centred", "rounds": 1}
    assert "came from the data" not in simulate(changes | {"task.mean": 50.0}).guarantee
    first = simulate(changes)
    for result in (first, umbel.resume(first, overrides={"rounds": 2}), umbel.simulate(first.folder / "config.toml")):
        assert "task.mean came from the data" in result.guarantee


def test_it_names_adaptation_and_records_that_the_server_validates_on():
    words = simulate(PROVIDER_DP | {"evaluate.validation": 0.2}).guarantee
    assert ("adaptation" in words, "evaluate.validation" in words) == (True, True)


def test_at_client_level_the_times_of_the_rounds_stay_with_the_coordinator(command):
    changes = CLIENT_DP | {"clients.per_round": 1, "speed.step_time": [1, 1, 50], "tracking.tensorboard": True}
    status, out, _ = command("simulate", write_experiment(changes), "--out", "run")
    assert (status, "Finished 3 rounds." in out, "virtual time" in out) == (0, True, False)
    assert [(line["seconds"], line["clock"]) for line in lines("run/metrics.jsonl")] == [(None, None)] * 3
    assert all(line["seconds"] > 0 <= line["clock"] for line in lines("run/coordinator-only/metrics.jsonl"))
    events = EventAccumulator("run/tensorboard").Reload()
    assert not {"seconds", "clock"} & set(events.Tags()["scalars"])
    assert len({event.wall_time for event in events.Scalars("epsilon")}) == 1
    assert "Timing" not in Path("run/report.html").read_text()
    assert umbel.report("run", simulate().folder).exists()


def test_at_client_level_a_time_limit_warns_and_is_named_for_good(caplog):
    result = simulate(CLIENT_DP | {"time_limit": 1e6})
    assert "time_limit makes the number of rounds depend" in caplog.text
    longer = umbel.resume(result, overrides={"rounds": 4, "time_limit": None})
    assert "Timing can show the sample: time_limit" in longer.guarantee


def test_a_simulation_says_when_it_stacks_providers():
    assert "in one batch" in simulate(PROVIDER_DP).guarantee
    assert "in one batch" not in simulate(PROVIDER_DP | {"train.accumulate": 2}).guarantee


def test_a_budget_that_is_raised_in_mid_run_is_the_one_that_is_stated():
    file = write_hospital("north")
    assert "at most epsilon 500 " in guarantee(submit([file], on_round=lambda *_: edit(file, {"policy.epsilon": 500})))


def test_an_overrun_withdraws_the_claim():
    hasty = write_hospital("south", STRICT | {"reply_seconds": 1e-9, "load_seconds": 1.0})
    assert "at south, the ledger's total is void" in guarantee(submit([write_hospital("north"), hasty]))


class Capped(ImageTask):
    most: int | None = None

    def load(self, split):
        return super().load(split)


def test_it_names_a_key_that_a_server_could_probe_the_data_with(caplog):
    name = f"{__name__}:Capped"
    file = write_hospital("north", allow={"tasks": [name]})
    changes = {"task.name": name, "task.dataset": "folder"} | {f"task.{key}": value for key, value in IMAGES.items()}
    assert "At north the server sets task keys" in guarantee(submit([file], changes))
    assert "task.most" in caplog.text
    assert "sets task keys" not in guarantee(submit([write_hospital("south")]))
