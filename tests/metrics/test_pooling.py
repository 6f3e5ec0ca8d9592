"""The sites' sums give the metrics of one evaluation of all their examples."""

import math
import pickle

import numpy as np
import pytest
import torch
from lifelines.utils import concordance_index
from scipy.optimize import brentq
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import umbel
from tests.metrics import draws
from tests.metrics.draws import added, pooled
from tests.support.errors import logged, raises
from tests.support.recipes import tiny
from umbel.experiment import load_experiment
from umbel.metrics import (
    as_scores,
    example_count,
    intervals_of,
    pooled_intervals,
    pooled_metrics,
    spread_shapes,
)
from umbel.tasks import TASKS
from umbel.tasks.context import ModelContext
from umbel.tasks.evaluation import evaluate
from umbel.tasks.tabular.survival import survival_scores


def thirds(count):
    return np.split(np.arange(count), [max(1, count // 7), max(2, count // 2)])


def classifier_sums(logits, labels):
    return added(umbel.classification_metrics(logits[part], labels[part]).sums() for part in thirds(len(labels)))


def built(name, folder, changes=None):
    config = load_experiment({"task": {"name": name}}, tiny(name, folder) | (changes or {})).config
    context = ModelContext(config, torch.device("cpu"))
    return context, context.task.load("train")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in TASKS.builtin if name not in ("tabular", "text")),
        ("text", {"task.window": 5, "task.width": 8}),
        ("tabular", {"task.model": "mlp"}),
        ("tabular", {"task.model": "mlp", "task.target": "smoker"}),
        ("tabular", {"task.model": "mlp", "task.target": "age", "task.kind": "regression"}),
    ],
)
def test_every_built_in_task_adds_up(name, changes, tmp_path):
    context, data = built(name, tmp_path, changes)
    whole = evaluate(context, data, batch_size=64)
    sites = [evaluate(context, data, part, batch_size=5) for part in thirds(len(data))]
    layouts = [{key: (total.shape, total.dtype) for key, total in each.sums().items()} for each in (whole, *sites)]
    assert layouts == [layouts[0]] * 4
    assert {dtype for _, dtype in layouts[0].values()} == {torch.int64, torch.float64}
    sums = added(each.sums() for each in sites)
    found = pooled_metrics(context.task, sums)
    assert example_count(sums) == len(data)
    assert list(found) == list(whole)
    for metric, value in whole.items():
        binned = metric in ("auroc", "calibration_intercept", "calibration_slope")
        assert found[metric] == (pytest.approx(value, abs=1e-3, rel=1e-3) if binned else pytest.approx(value, rel=1e-5))
    parts = zip(sites, thirds(len(data)), strict=True)
    spreads = added(scores.spread_sums(sums, part) for scores, part in parts)
    assert {key: tuple(total.shape) for key, total in spreads.items()} == spread_shapes(sums)
    assert spreads["patients"] == len(data)
    intervals = pooled_intervals(context.task, sums, spreads)
    assert intervals
    for metric, ends in pooled([(whole, np.arange(len(data)))], context.task)[1].items():
        assert intervals[metric] == pytest.approx(ends, rel=1e-4)
    assert all(low < found[metric] < high for metric, (low, high) in intervals.items())


@pytest.mark.parametrize("name", ["causal-lm", "docvqa"])
def test_a_subclass_is_scored_by_its_own_loss(name, tmp_path):
    context, data = built(name, tmp_path)
    usual = evaluate(context, data, np.arange(4), batch_size=4)["loss"]

    class Doubled(type(context.task)):
        def loss(self, model, batch):
            return 2 * super().loss(model, batch)

    context.task = Doubled(**context.task.model_dump())
    assert evaluate(context, data, np.arange(4), batch_size=4)["loss"] == pytest.approx(2 * usual, rel=1e-4)


def test_survival_pools_only_the_pairs_within_each_site():
    random = np.random.default_rng(0)
    sites = [
        (random.normal(size=n).round(1), random.integers(9, size=n) * 1.0, random.integers(2, size=n)) for n in (9, 40)
    ]
    pairs = [
        (risks[first] > risks[second]) + (risks[first] == risks[second]) / 2
        for risks, times, events in sites
        for first in np.flatnonzero(events)
        for second in np.flatnonzero((times > times[first]) | ((times == times[first]) & (events == 0)))
    ]
    scores = [survival_scores(*site) for site in sites]
    risks, times, events = sites[1]
    assert scores[1]["c_index"] == pytest.approx(concordance_index(times, -risks, events))
    found = pooled_metrics(None, added(each.sums() for each in scores))
    assert found == {"c_index_within_sites": pytest.approx(np.mean(pairs))}
    rows = np.arange(40)
    assert intervals_of(scores[1], None, umbel.Data(rows), rows).keys() == {"c_index"}


@pytest.mark.parametrize(
    ("classes", "centre", "scale", "share"),
    [
        *((2, centre, scale, 0.5) for centre, scale in [(0, 1), (0, 8), (0, 0.001), (-0.7, 0.003), (1, 0.03)]),
        (2, -7, 1, 0.005),
        (2, -5, 0.01, 0.005),
        *((classes, 0, scale, None) for classes in (3, 10, 24) for scale in (0.003, 0.01, 0.1, 0.3, 1, 3)),
    ],
)
def test_the_binned_auroc_is_within_a_thousandth(classes, centre, scale, share):
    random = np.random.default_rng(0)
    if classes == 2:
        labels = (random.random(4000) < share).astype(int)
        logits = centre + scale * (random.normal(size=4000) + labels)
        exact = metrics.roc_auc_score(labels, logits)
    else:
        labels = random.integers(classes, size=4000)
        logits = scale * (random.normal(size=(4000, classes)) + np.eye(classes)[labels])
        exact = metrics.roc_auc_score(labels, torch.from_numpy(logits).softmax(1), multi_class="ovr")
    found = pooled_metrics(None, classifier_sums(torch.from_numpy(logits), torch.from_numpy(labels)))
    assert found["auroc"] == pytest.approx(exact, abs=0.001)


@pytest.mark.parametrize("classes", [2, 3, 24, 25, 20_000, 60_000])
def test_the_sums_stay_small_whatever_the_number_of_classes(classes):
    sums = umbel.classification_metrics(torch.zeros(3, classes), torch.tensor([0, 1, 1])).sums()
    assert sum(total.numel() for total in sums.values()) < 50_000
    assert ("auroc" in pooled_metrics(None, sums)) == (classes <= 24)


@pytest.mark.parametrize(("shift", "stretch"), [(0, 1), (-6, 1), (3, 5), (0, 0.02), (1, -1)])
def test_calibration_and_brier_are_scikit_learns(shift, stretch):
    random = np.random.default_rng(0)
    truth = random.normal(size=2000) - 2
    labels = random.random(2000) < 1 / (1 + np.exp(-truth))
    logits = shift + stretch * truth
    expected = {
        "brier": metrics.brier_score_loss(labels, 1 / (1 + np.exp(-logits))),
        "calibration_slope": LogisticRegression(C=1e12, tol=1e-10).fit(logits[:, None], labels).coef_.item(),
        "calibration_intercept": brentq(lambda add: (1 / (1 + np.exp(-logits - add)) - labels).sum(), -30, 30),
    }
    pair = (torch.from_numpy(logits), torch.from_numpy(labels))
    for found, error in (
        (umbel.classification_metrics(*pair), 1e-5),
        (pooled_metrics(None, classifier_sums(*pair)), 1e-3),
    ):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=error, abs=error)


def test_separated_classes_have_no_slope_and_a_diverged_model_no_auroc():
    labels = torch.tensor([0, 0, 1, 1, 0, 1, 1])
    assert pooled_metrics(None, classifier_sums(labels - 0.5, labels)).causes.keys() == {"calibration_slope"}
    diverged = torch.tensor([math.nan, 1, 2, 3, 4, 5, 6])
    for found in (
        umbel.classification_metrics(diverged, labels),
        pooled_metrics(None, classifier_sums(diverged, labels)),
    ):
        assert math.isnan(found["auroc"])
        assert math.isnan(found["loss"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draw", [draws.binary, draws.four_classes, draws.regression, draws.survival])
def test_impossible_sums_raise_nothing(draw):
    scores = draw(np.random.default_rng(0), 50, 1)
    patients = np.arange(50)
    sums = scores.sums()
    spreads = scores.spread_sums(sums, patients)
    for factor in (0, -1, math.nan, math.inf):
        found = pooled_metrics(None, {name: total * factor for name, total in sums.items()})
        assert found.causes.keys() == found.keys() != set()
    for factor in (0, -1, math.nan, math.inf, 1e300, 1e-300, torch.tensor([1, -1])):
        for name, total in sums.items():
            wrong = sums | {
                name: total.double()
                * torch.as_tensor(factor, dtype=torch.float64)
                .reshape(-1)
                .repeat(total.numel())[: total.numel()]
                .view(total.shape)
            }
            assert not any(map(math.isinf, pooled_metrics(None, wrong).values()))
            own = scores.spread_sums(wrong, patients)
            assert all(each.isfinite().all() for each in own.values())
            assert all(low < high for low, high in pooled_intervals(None, wrong, own).values())
    for factor in (0, -1, math.nan, math.inf):
        assert pooled_intervals(None, sums, {name: total * factor for name, total in spreads.items()}) == {}
    for name in sums:
        for shape in ((), (0,), (2, 0), (1, 4, 2, 1), (1, 4, 2, 0), (5, 5)):
            assert not any(map(math.isinf, pooled_metrics(None, sums | {name: torch.ones(shape)}).values()))


class Flagging(umbel.Task):
    def build_model(self):
        return torch.nn.Identity()

    def load(self, split):
        return None

    def loss(self, model, batch):
        return batch[:, 0].mean()

    def score(self, model, batch):
        return {"loss": self.loss(model, batch), "größe": batch[:, 1].mean(), "x" * 200: 1.0}

    def metric_sums(self, model, batch):
        flagged = batch[:, 0] > 0.5
        return {"flagged": flagged.sum(), "hits": int((flagged & (batch[:, 1] > 0.3)).sum()), "both": batch.sum(0)}

    def metrics_from_sums(self, sums):
        return {"precision": sums["hits"] / sums["flagged"], "ratio": float(sums["both"][0]) / float(sums["both"][1])}


def evaluated(task, rows, size=8):
    return task.evaluate(None, [(batch, len(batch)) for batch in rows.split(size)])


ROWS = torch.rand(200, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def test_a_users_means_and_own_sums_add_up():
    task = Flagging()
    sites = [(evaluated(task, ROWS[part]), part) for part in thirds(200)]
    found, intervals = pooled(sites, task)
    assert found == pytest.approx(
        {
            "loss": ROWS[:, 0].mean().item(),
            "größe": ROWS[:, 1].mean().item(),
            "precision": metrics.precision_score(ROWS[:, 1] > 0.3, ROWS[:, 0] > 0.5),
            "ratio": (ROWS[:, 0].sum() / ROWS[:, 1].sum()).item(),
        }
    )
    assert all(name.isascii() and len(name) <= 100 for name in sites[0][0].sums())
    assert intervals.keys() == {"loss", "größe"}


def test_batches_that_share_a_patient_are_one_cluster():
    scores = evaluated(Flagging(), ROWS[:48])
    assert scores.spread_sums(scores.sums(), np.arange(48) // 12)["patients"] == 2


def test_own_sums_that_the_task_cannot_finish_leave_the_other_metrics(caplog):
    sums = evaluated(Flagging(), ROWS).sums() | {"own/both": torch.zeros(2)}
    assert pooled_metrics(Flagging(), sums).keys() == {"loss", "größe"}
    assert logged(caplog, "own-sums-fail")


@pytest.mark.parametrize(
    ("code", "sums"),
    [
        ("uneven-sums", lambda batch: {"rows": batch[:, 0]}),
        ("sums-too-large", lambda _: {"many": torch.zeros(50_001)}),
        ("unnamed-metrics", lambda batch: batch.sum()),
        ("unfinished-sums", lambda batch: {"all": batch.sum()}),
    ],
)
def test_a_mistake_in_own_sums_names_the_method(code, sums):
    class Mistaken(Flagging):
        metrics_from_sums = umbel.Task.metrics_from_sums

        def metric_sums(self, model, batch):
            return sums(batch)

    with raises(code, "Mistaken", "metric_sums"):
        evaluated(Mistaken(), ROWS[:20])


def test_a_plain_dict_and_an_overwritten_metric_have_no_sums():
    assert as_scores({"loss": torch.tensor(2.0)}).sums() == {}
    scores = umbel.classification_metrics(torch.zeros(3), torch.zeros(3))
    scores["mine"] = 1.0
    assert as_scores(pickle.loads(pickle.dumps(scores))).sums()
    scores["loss"] = 9.0
    assert scores.sums() == {}
