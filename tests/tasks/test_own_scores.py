"""What a user's `score` returns is ranked and combined as its name says, or refused."""

from typing import ClassVar

import pytest
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import TensorDataset

import umbel
from tests.support.errors import raises
from umbel.tasks.scoring import direction


class Diabetes(umbel.Task):
    headline: ClassVar[str] = "MAPE"
    costs: ClassVar[frozenset[str]] = frozenset({"distance"})
    extra: str = ""

    def build_model(self):
        return nn.Linear(10, 1)

    def load(self, split):
        inputs, targets = (torch.tensor(each).float() for each in load_diabetes(return_X_y=True))
        rows = (torch.arange(len(targets)) % 5 == 0) == (split == "test")
        return umbel.Data(TensorDataset(inputs[rows], targets[rows] / 100))

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0])[:, 0], batch[1])

    def score(self, model, batch):
        errors = model(batch[0])[:, 0] - batch[1]
        mse = errors.square().mean()
        found = {"loss": mse, "rmse": mse.sqrt(), "MAPE": (errors / batch[1]).abs().mean()}
        extras = {"r2": 1 - mse / batch[1].var(correction=0), "f1": errors.abs().clamp(max=1).mean()}
        return found | {name: value for name, value in extras.items() if name == self.extra}


def run(extra=""):
    experiment = {"rounds": 3, "task": {"name": f"{__name__}:Diabetes", "extra": extra}, "train": {"lr": 0.02}}
    experiment |= {"clients": {"count": 4, "holdout": 0.2}, "evaluate": {"sites": True, "batch_size": 8}}
    return umbel.simulate(experiment, overrides={"simulation.engine": "local"}, out="run")


def test_an_rmse_is_the_root_of_the_pooled_mean_and_the_best_round_has_the_least_error():
    result = run("f1")  # that one is a mean over examples, so its name does no harm
    last = result.metrics[-1]
    for prefix in ("test", "site_test"):
        assert last[f"{prefix}_rmse"] == pytest.approx(last[f"{prefix}_loss"] ** 0.5, rel=1e-5)
    values = [line[result.best["figure"]] for line in result.metrics]
    assert result.best["value"] == min(values) < max(values)


def test_a_score_that_depends_on_the_batches_is_refused():
    with raises("score-is-no-mean", "'r2'"):
        run("r2")


@pytest.mark.parametrize(
    ("metric", "sign"),
    [("val_distance", -1), ("test_mse", -1), ("val_MAE", -1), ("val_neg_mse", 1), ("val_answer", 1), ("accuracy", 1)],
)
def test_a_tasks_own_costs_add_to_the_usual_errors(metric, sign):
    assert direction(Diabetes(), metric) == sign
