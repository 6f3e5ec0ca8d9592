"""A 95% interval covers the truth in 92% to 98% of 500 draws."""

import numpy as np
import pytest
import torch

import umbel
from tests.metrics import draws
from umbel.metrics import intervals_of
from umbel.metrics.scores import scores_of
from umbel.metrics.terms import mean_terms

OF_ANY_CLASSIFIER = {"loss", "accuracy", "auroc", "f1", "brier"}
OF_TWO_CLASSES = OF_ANY_CLASSIFIER | {"sensitivity", "specificity", "ppv", "npv"}
OF_TWO_CLASSES |= {"calibration_intercept", "calibration_slope"}
OF_REGRESSION = {"loss", "rmse", "mae", "r2"}
CASES = [
    (draws.binary, 1, OF_TWO_CLASSES),
    (draws.binary, 4, OF_TWO_CLASSES),
    (draws.rare, 1, OF_TWO_CLASSES),
    # This model flags hardly anyone, so most draws have a share of 0 or 1 that gets no interval.
    (draws.rare_calibrated, 1, OF_TWO_CLASSES - {"f1", "sensitivity", "specificity", "ppv"}),
    (draws.four_classes, 4, OF_ANY_CLASSIFIER),
    (draws.regression, 1, OF_REGRESSION),
    (draws.regression, 4, OF_REGRESSION),
    (draws.survival, 4, {"c_index_within_sites"}),
    (draws.rare_survival, 1, {"c_index_within_sites"}),
]


@pytest.mark.parametrize(("draw", "rows", "names"), CASES, ids=[f"{draw.__name__}-{rows}" for draw, rows, _ in CASES])
def test_pooled_intervals_hold_their_level(draw, rows, names):
    found = {name: each for name, each in draws.coverage(draw, rows).items() if each[1] > 400}
    print(found)
    assert found.keys() == names
    assert {name: share for name, (share, _) in found.items() if not 0.92 <= share <= 0.98} == {}


class Passthrough(umbel.Task):
    """Its examples are their own losses."""

    def build_model(self):
        return torch.nn.Identity()

    def load(self, split):
        return None

    def loss(self, model, batch):
        return batch.mean()


@pytest.mark.parametrize("kind", ["plain dict", "batch means", "several predictions an example"])
def test_a_sites_own_intervals_go_by_patient_whatever_the_task_returns(kind):
    random = np.random.default_rng(0)
    task = Passthrough()
    indices = np.arange(80)
    data = umbel.Data(indices, providers=indices // 4)
    covered = []
    for _ in range(500):
        values = torch.from_numpy(draws.alike(random, 20, 4))

        def evaluate(part, values=values):
            if kind == "several predictions an example":
                return scores_of({"mean/loss": mean_terms(values[part].repeat(3) + 5)})
            scores = task.evaluate(None, [(batch + 5, len(batch)) for batch in values[part].split(32)])
            return dict(scores) if kind == "plain dict" else scores

        low, high = intervals_of(evaluate(indices), evaluate, data, indices)["loss"]
        covered.append(low <= 5 <= high)
    print(np.mean(covered))
    assert 0.92 <= np.mean(covered) <= 0.98
