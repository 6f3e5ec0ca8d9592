"""A run's pooled metrics are those of the sites' test examples together, wherever the run shows them."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import umbel
from tests.support.provisioned import IN_THE_CLEAR, NAMES
from tests.support.recipes import tiny
from tests.support.scored_sites import (
    TABLE_TASKS,
    Scored,
    other_hospitals,
    stored,
    table_hospitals,
    table_study,
    ward,
)
from tests.support.tables import write_table
from umbel.reports.scores.site_results import number
from umbel.tasks import TASKS

POLICIES = pytest.mark.parametrize("policy", [{}, IN_THE_CLEAR], ids=["masked", "clear"])
OTHER_TASKS = [name for name in TASKS.builtin if name not in ("tabular", "synthetic")]  # which reads no files
FROM_HISTOGRAMS = {"auroc": 0.001, "calibration_intercept": 0.005, "calibration_slope": 0.01}  # with their tolerances


@pytest.fixture
def scored(monkeypatch):
    return Scored(monkeypatch)


def classifier_metrics(outputs, labels):
    chances = softmax(outputs if outputs.shape[1] > 1 else outputs * [0, 1], axis=1)
    guesses = chances.argmax(1)
    found = {"loss": metrics.log_loss(labels, chances), "accuracy": metrics.accuracy_score(labels, guesses)}
    if chances.shape[1] > 2:
        return found | {
            "auroc": metrics.roc_auc_score(labels, chances, multi_class="ovr"),
            "f1": metrics.f1_score(labels, guesses, average="macro"),
        }
    log_odds = np.log(chances[:, 1] / chances[:, 0])
    return found | {
        "auroc": metrics.roc_auc_score(labels, log_odds),
        "f1": metrics.f1_score(labels, guesses),
        "sensitivity": metrics.recall_score(labels, guesses),
        "specificity": metrics.recall_score(labels, guesses, pos_label=0),
        "brier": metrics.brier_score_loss(labels, chances[:, 1]),
        "calibration_intercept": brentq(lambda shift: (expit(log_odds + shift) - labels).sum(), -30, 30),
        "calibration_slope": LogisticRegression(C=1e12, tol=1e-9).fit(log_odds[:, None], labels).coef_[0, 0],
    }


def concordances(risks, targets):
    risks = risks[:, 0]
    times, events = targets.T
    for first in np.flatnonzero(events):
        later = risks[(times > times[first]) | ((times == times[first]) & (events == 0))]
        yield from (risks[first] > later) + (risks[first] == later) / 2


def table_metrics(kind, scored):
    outputs, targets = scored.predictions()
    if kind == "regression":
        scale = pd.concat(map(ward, range(3))).level.std()
        return {
            "r2": metrics.r2_score(targets, outputs),
            "rmse": pytest.approx(scale * metrics.root_mean_squared_error(targets, outputs), rel=0.05),
            "loss": metrics.mean_squared_error(targets, outputs) / 2,
        }
    if kind == "survival":
        pairs = [each for site in scored.batches for each in concordances(*scored.predictions([site]))]
        return {"c_index_within_sites": np.mean(pairs)}
    if kind == "own":
        chances = expit(outputs[:, 0])
        return {
            "loss": metrics.log_loss(targets, chances),
            "precision": metrics.precision_score(targets, chances > 0.5),
        }
    return classifier_metrics(outputs, targets)


def without_small_cells(expected, scored):
    """Return the metrics less those of the confusion matrix, having seen that some site has a small cell in it."""
    tables = [scored.predictions([site]) for site in scored.batches]
    cells = np.array([metrics.confusion_matrix(labels, outputs.argmax(1)) for outputs, labels in tables])
    assert cells[cells > 0].min() < 5
    return {name: value for name, value in expected.items() if name not in ("f1", "sensitivity", "specificity")}


def assert_everywhere(folder, expected, count, slack=1):
    """Check metrics.jsonl, sites.json and the report. `slack` widens the tolerance of what comes from histograms."""
    last, results = stored(folder)
    report = (folder / "report.html").read_text()
    row = report.rpartition("all examples together</td>")[2].partition("</tr>")[0]
    assert (len(results["overall"]["sites"]), results["overall"]["n"]) == (3, count)
    for name, value in expected.items():
        if isinstance(value, float):
            value = pytest.approx(value, abs=slack * FROM_HISTOGRAMS.get(name, 0) + 1e-6, rel=1e-4)
        overall = results["overall"]["metrics"][name]
        assert [last[f"site_test_{name}"], results["summary"][name]["overall"], overall["value"]] == [value] * 3, name
        assert number(overall["value"]) in row
        if "low" in overall:
            assert overall["low"] < overall["value"] < overall["high"]
            assert f"{number(overall['low'])} to {number(overall['high'])}" in row
    assert any("low" in each for each in results["overall"]["metrics"].values())


@pytest.mark.parametrize("masked", [False, True], ids=["clear", "masked"])
@pytest.mark.parametrize("kind", TABLE_TASKS)
def test_a_simulated_table_gives_scikit_learns_metrics(kind, masked, scored):
    path = write_table("all.csv", pd.concat(ward(at).assign(hospital=name) for at, name in enumerate(NAMES)))
    changes = {"task.path": path, "simulation.engine": "local", "secure_aggregation.enabled": masked}
    run = umbel.simulate(table_study(kind, changes))
    expected = table_metrics(kind, scored)
    assert_everywhere(run.folder, expected, scored.count)
    (run.folder / "sites.json").unlink()
    later = umbel.evaluate(run, sites=True)
    assert [later[f"site_test_{name}"] for name in expected] == [run.metrics[-1][f"site_test_{x}"] for x in expected]
    assert_everywhere(run.folder, expected, scored.count)


@POLICIES
@pytest.mark.parametrize("kind", TABLE_TASKS)
def test_hospitals_tables_give_scikit_learns_metrics(kind, policy, scored):
    sites = table_hospitals(kind, policy)
    run = sites.submit(table_study(kind))
    expected = table_metrics(kind, scored)
    if policy and kind == "classes":
        expected = without_small_cells(expected, scored)
    assert_everywhere(run.path, expected, scored.count, slack=3 if policy else 1)
    before = run.site_results()
    sites.work(run, "assess")
    assert run.site_results() == before


@POLICIES
@pytest.mark.parametrize("name", OTHER_TASKS)
def test_hospitals_give_the_metrics_of_one_evaluation_for_every_other_task(name, policy, scored):
    sites, experiment = other_hospitals(name, policy)
    run = sites.submit(experiment)
    expected = classifier_metrics(*scored.predictions()) if name == "image" else scored.in_one_evaluation()
    if policy and name == "image":
        expected = without_small_cells(expected, scored)
    assert_everywhere(run.path, expected, scored.count, slack=10 if policy else 1)


@pytest.mark.parametrize("name", OTHER_TASKS)
def test_a_simulation_gives_the_metrics_of_one_evaluation_for_every_other_task(name, scored, tmp_path):
    changes = {"rounds": 1, "train.steps": 2, "train.batch_size": 2, "simulation.engine": "local"}
    changes |= {"clients.count": 3, "clients.holdout": 0.7, "evaluate.sites": True, "evaluate.central": False}
    if name == "text":
        changes |= {"task.window": 5, "task.width": 8, "clients.partition": "iid"}
    last = umbel.simulate({"task": {"name": name}}, overrides=tiny(name, tmp_path) | changes).metrics[-1]
    assert sum(map(bool, scored.batches.values())) > 1
    expected = classifier_metrics(*scored.predictions()) if name == "image" else scored.in_one_evaluation()
    for metric, value in expected.items():
        assert last[f"site_test_{metric}"] == pytest.approx(value, rel=1e-4, abs=FROM_HISTOGRAMS.get(metric, 1e-6))


def test_the_pooled_aurocs_interval_is_as_wide_as_delongs(scored):
    path = write_table("all.csv", pd.concat(ward(at).assign(hospital=name) for at, name in enumerate(NAMES)))
    run = umbel.simulate(table_study("binary", {"task.path": path, "secure_aggregation.enabled": True}))
    outputs, labels = scored.predictions()
    log_odds = outputs[:, -1] - outputs[:, :-1].sum(1)
    wins = log_odds[labels == 1][:, None] > log_odds[labels == 0]
    error = np.sqrt(sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1)))
    found = stored(run.folder)[1]["overall"]["metrics"]["auroc"]
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * error, rel=0.03)


@POLICIES
def test_a_hospital_with_few_ill_test_patients_is_pooled_under_masks_alone(policy, scored):
    tables = {name: ward(at) for at, name in enumerate(NAMES)}
    tables["north"]["disease"] = (tables["north"].index < 7).astype(int)
    run = table_hospitals("binary", policy, tables).submit(table_study("binary"))
    assert 0 < scored.predictions(["north"])[1].sum() < 5
    last, results = stored(run.path)
    covered = ["east", "south"] if policy else list(NAMES)
    assert results["overall"]["sites"] == covered
    assert "metrics" not in results["sites"]["north"]
    assert last["site_test_loss"] == pytest.approx(classifier_metrics(*scored.predictions(covered))["loss"], rel=1e-4)
    assert ("east, south" in (run.path / "report.html").read_text()) == bool(policy)
