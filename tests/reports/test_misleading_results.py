"""Results that could mislead, or errors that could blame the wrong thing, each in a whole run."""

import json
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import umbel
from tests.support.errors import raises
from tests.support.runs import rows, simulate
from tests.support.tables import experiment, study, write_table


def run_of(task, changes):
    return umbel.simulate({"rounds": 1, "task": {"name": task}, "simulation": {"engine": "local"}}, overrides=changes)


class Marks(umbel.Task):
    """Each example is its own accuracy. Six sites hold four wrong examples, and six hold six right ones."""

    one_provider_a_site: bool = False

    def build_model(self):
        return nn.Linear(1, 1)

    def load(self, split):
        sites = torch.arange(12).repeat_interleave(torch.tensor([4] * 6 + [6] * 6))
        providers = sites if self.one_provider_a_site else None
        return umbel.Data(TensorDataset((sites >= 6).float()[:, None]), sites=sites, providers=providers)

    def loss(self, model, batch):
        return model(batch[0]).square().mean()

    def score(self, model, batch):
        return {"loss": self.loss(model, batch), "accuracy": batch[0].mean()}


HELD_OUT = {"clients.partition": "natural", "clients.holdout": 0.5, "evaluate.sites": True}


def test_a_sites_weight_in_a_test_metric_is_its_number_of_test_examples():
    run = run_of(Marks, HELD_OUT)
    own = [row for row in rows(run.folder / "sites.csv") if row["metric"] == "accuracy"]
    expected = sum(int(row["n"]) * float(row["value"]) for row in own) / sum(int(row["n"]) for row in own)
    assert expected != pytest.approx(0.6, abs=0.01)  # which is the sites' weight by all their held-out examples
    assert run.metrics[-1]["site_test_accuracy"] == pytest.approx(expected)


def test_a_holdout_that_leaves_no_site_a_test_example_is_refused():
    with raises("nothing-held-out", "clients.holdout"):
        run_of(Marks, HELD_OUT | {"task.one_provider_a_site": True})


class Undefined(Marks):
    headline: ClassVar[str] = "accuracy"

    def score(self, model, batch):
        return {"accuracy": 1.0 if batch[0].any() else torch.nan}


def test_adaptation_blames_no_policy_for_a_metric_that_is_undefined():
    adapt = {"adapt.methods": ["fine-tune"], "adapt.epochs": 1, "adapt.alone_epochs": 1, "evaluate.central": False}
    found = umbel.adapt(run_of(Undefined, HELD_OUT | adapt))["sites"]
    assert ("note" in found["0"], "note" in found["11"]) == (True, False)
    assert "policy" not in found["0"]["note"]


def test_the_calibration_error_has_no_interval_and_the_slope_has_one():
    run = umbel.simulate(experiment(write_table("study.csv", study(600)), {"evaluate.sites": True}))
    results = json.loads((run.folder / "sites.json").read_text())
    for scored in (results["overall"], *results["sites"].values()):
        assert scored["metrics"]["calibration_error"].keys() == {"value"}
        assert scored["metrics"]["calibration_slope"].keys() == {"value", "low", "high"}


class Counts(umbel.Task):
    """BatchNorm on a count in the millions."""

    def build_model(self):
        return nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))

    def load(self, split):
        targets = torch.randn(30_000, 1, generator=torch.Generator().manual_seed(0))
        return umbel.Data(TensorDataset(5e6 + 7e5 * targets, targets))

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


def test_the_secure_sum_holds_the_variance_of_an_input_in_raw_units():
    changes = {"clients.count": 3, "train.batch_size": 500, "train.lr": 0.01}
    clear, masked = (run_of(Counts, changes | {"secure_aggregation.enabled": each}) for each in (False, True))
    assert masked.metrics[-1]["test_loss"] == pytest.approx(clear.metrics[-1]["test_loss"], rel=1e-3)


class LogsAVector(umbel.Algorithm):
    def server_update(self, state, delta, means, server):
        server.metrics["first_three"] = delta[:3]
        return state, delta


def test_a_vector_among_an_algorithms_metrics_is_named():
    with raises("metric-not-a-number", "first_three"):
        simulate({"algorithm.name": LogsAVector})
