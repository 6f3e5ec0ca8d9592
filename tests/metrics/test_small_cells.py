"""What a curious server can read in the sums that real sites send it for an evaluation."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics

import umbel
from tests.metrics.draws import added
from tests.support.errors import raises
from tests.support.provisioned import IN_THE_CLEAR, NAMES
from tests.support.scored_sites import Flagging, Scored, stored, table_hospitals, table_study, ward
from umbel.common.round import Total
from umbel.common.wire.frames import Status
from umbel.data.tables.preprocessing import Encoding
from umbel.metrics import pooled_metrics
from umbel.queries.evaluate import Assess, Evaluate, ScoreSpreads, ScoreSums
from umbel.server import assessment
from umbel.server.sites.asker import Asker
from umbel.tasks.tabular.outcomes.regression import Regression

HISTOGRAM = "classification/histogram"
OF_CONFUSION = ["f1", "sensitivity", "specificity"]


def sent(logits, labels, patients=None):
    """Return a classifier's scores as they leave a site with the default least size, in the clear."""
    scores = umbel.classification_metrics(torch.as_tensor(logits), torch.as_tensor(labels))
    return scores.without_small_cells(np.arange(len(labels)) if patients is None else patients, 5)


def test_a_histogram_tells_only_the_mean_and_deviation_of_a_cell_of_patients():
    healthy = np.linspace(-3, 3, 40)
    labels = np.arange(45) >= 40
    ill = 1 + np.array([-0.5, -0.25, 0, 0.125, 0.625])
    one, mirrored, shifted = (sent(np.append(healthy, each), labels) for each in (ill, 2 - ill, ill + 0.1))
    assert torch.equal(one.sums()[HISTOGRAM], mirrored.sums()[HISTOGRAM])
    assert not torch.equal(one.sums()[HISTOGRAM], shifted.sums()[HISTOGRAM])
    pooled = sent(np.linspace(-2, 2, 200), np.arange(200) % 2).sums()  # whatever the server says that the total is
    spreads = [each.spread_sums(pooled, np.arange(45)) for each in (one, mirrored)]
    for name in ("auroc", "calibration_intercept", "calibration_slope"):
        torch.testing.assert_close(*(each[f"spread/{name}"] for each in spreads))


def test_a_cell_counts_patients_and_not_rows():
    labels = np.arange(100) >= 50
    patients = np.arange(100) // 10
    ill = np.repeat([-0.5, -0.25, 0, 0.125, 0.625], 10)
    one, mirrored = (sent(np.append(np.linspace(-3, 3, 50), each), labels, patients) for each in (ill, -ill))
    assert torch.equal(one.sums()[HISTOGRAM], mirrored.sums()[HISTOGRAM])


def test_no_histogram_leaves_if_one_patient_stands_out_of_equal_scores():
    found = sent([-1.0] * 20 + [1.0] * 20 + [1.0] * 19 + [2.5], np.arange(60) >= 40)
    assert HISTOGRAM not in found.sums()
    assert "auroc" in found.withheld()


@pytest.mark.parametrize(("missed", "withheld"), [(0, False), (1, True), (4, True), (5, False)])
def test_a_confusion_matrix_with_a_small_cell_leaves_neither_as_sums_nor_as_metrics(missed, withheld):
    labels = np.arange(60) >= 30
    flagged = np.arange(60) >= 30 + missed
    found = sent(np.where(flagged, 1.0, -1.0), labels)
    assert [f"mean/{name}" not in found.sums() for name in OF_CONFUSION] == [withheld] * 3
    assert [math.isnan(found[name]) and name in found.causes for name in OF_CONFUSION] == [withheld] * 3
    assert found["accuracy"] == 1 - missed / 60


def test_the_counts_of_many_classes_and_the_tenths_of_confidence_have_no_small_cell_either():
    labels = np.arange(60) % 3
    logits = 3 * np.eye(3)[labels]
    assert sent(logits, labels).withheld() == []
    logits[0] = [0, 0.1, 0]
    assert not {"classification/f1", "classification/calibration"} & sent(logits, labels).sums().keys()


def test_no_squares_leave_if_a_few_targets_stand_out():
    def scores(targets):
        found = Regression(Encoding(name="dose", mean=0.0, scale=1.0)).metrics(
            torch.zeros(40, 1), torch.tensor(targets)
        )
        return found.without_small_cells(np.arange(40), 5)

    assert scores([0.0] * 38 + [37.5, 80.0]) is None
    assert "regression/moments" in scores([0.0] * 35 + [1.0, 2.0, 3.0, 4.0, 5.0]).sums()


@pytest.mark.parametrize(("false_alarms", "withheld"), [(1, ["precision"]), (5, [])])
def test_a_small_count_among_a_users_own_sums_withholds_them(false_alarms, withheld):
    batch = torch.ones(30, 1), (torch.arange(30) >= false_alarms).long()
    found = Flagging().evaluate(torch.nn.Identity(), [(batch, 30)]).without_small_cells(np.arange(30), 5)
    assert found.withheld() == withheld
    assert any(name.startswith("own/") for name in found.sums()) == math.isfinite(found["precision"]) == (not withheld)


@pytest.mark.parametrize(
    ("count", "events", "values", "most"),
    [(120, 7, None, 0.015), (120, 40, None, 0.003), (2000, 100, None, 0.001), (120, 40, 4, 0.015)],
)
def test_the_auroc_of_four_sites_stand_ins_is_close_and_not_inflated(count, events, values, most):
    """With `values`, the scores take so few distinct values, as those of a model with two binary inputs do."""
    errors = []
    labels = np.arange(4 * count) % count < events
    for seed in range(30):
        logits = np.random.default_rng(seed).normal(size=4 * count) + 1.4 * labels - 3
        if values:
            logits = np.digitize(logits, np.quantile(logits, np.arange(1, values) / values)) - 3.0
        sites = [sent(logits[part], labels[part]) for part in np.split(np.arange(4 * count), 4)]
        found = pooled_metrics(None, added(each.sums() for each in sites))["auroc"]
        errors.append(found - metrics.roc_auc_score(labels, logits))
    print(f"The mean error is {np.mean(errors):.4f}, and the largest {np.abs(errors).max():.4f}")
    assert abs(np.mean(errors)) < most / 5
    assert np.abs(errors).max() < most


@pytest.fixture
def final_evaluation(monkeypatch):
    """Give the federation, the round, the model and the sites with which the server last asked for an evaluation."""
    calls = []
    score_at_sites = assessment.score_at_sites

    def noting(federation, kind, number, model, members):
        calls[:] = federation, number, model, members
        return score_at_sites(federation, kind, number, model, members)

    monkeypatch.setattr(assessment, "score_at_sites", noting)
    return calls


def test_one_hospitals_small_cell_leaves_by_no_query_and_no_pooled_value_is_made_of_the_others(
    final_evaluation, monkeypatch
):
    scored = Scored(monkeypatch)
    tables = {name: ward(at, 80 if name == "north" else None) for at, name in enumerate(NAMES)}
    run = table_hospitals("binary", IN_THE_CLEAR, tables).submit(table_study("binary"))
    outputs, labels = scored.predictions(["north"])
    cells = metrics.confusion_matrix(labels, outputs[:, -1] > outputs[:, :-1].sum(1))
    assert cells.sum(1).min() >= 5 > cells[cells > 0].min()
    last, results = stored(run.path)
    assert results["overall"]["sites"] == list(NAMES)
    assert "site_test_auroc" in last
    for name in OF_CONFUSION:
        assert f"site_test_{name}" not in last
        assert results["overall"]["metrics"][name]["value"] is None
        assert results["sites"]["north"]["metrics"][name].keys() == {"value", "undefined"}

    federation, number, model, members = final_evaluation
    north = [member for member in members if member.name == "north"]
    everything = umbel.classification_metrics(*map(torch.from_numpy, scored.predictions())).sums()
    outline = {f"test/{name}": total for name, total in everything.items()}
    federation.ask(ScoreSums(number, model, outline), north, into=(sums := Total()))
    federation.ask(ScoreSpreads(number, model, everything), north, into=(spreads := Total()))
    assert sums.tensors["test/examples"] == spreads.tensors["examples"] == len(labels)
    for name in OF_CONFUSION:
        assert not sums.tensors[f"test/mean/{name}"].any()
        assert not spreads.tensors[f"spread/{name}"].any()
    exact = umbel.classification_metrics(torch.from_numpy(outputs), torch.from_numpy(labels)).sums()[HISTOGRAM]
    assert (exact * sums.tensors[f"test/{HISTOGRAM}"])[0, -1].sum() < 3  # the finest bins that the two have in common


def test_a_site_that_demands_the_secure_sum_sends_no_sum_in_the_clear(final_evaluation):
    sites = table_hospitals("binary", {})
    run = sites.submit(table_study("binary"))
    federation, number, model, members = final_evaluation
    sums = umbel.classification_metrics(torch.randn(20), torch.arange(20) % 2).sums()
    outline = {f"test/{name}": total for name, total in sums.items()}
    queries = [Evaluate(number, model), Assess(number, model), ScoreSums(number, model, outline)]
    for query in [*queries, ScoreSpreads(number, model, sums)]:
        question = query.question(members[0])
        instruction = Asker.instruction(federation.asker, query, question)
        reply = sites.send("east", instruction, question.whole() if question.whole else question.body)
        assert reply.examples == 0
        if query.summed:  # asked without the secure sum's envelope
            assert reply.status is not Status.OK
        else:
            parts = query.read(members[0], reply).parts
            assert (parts["sums"], parts["counts"], parts["details"].withheld) == ({}, {}, [])
            assert "test_auroc" in reply.metrics
            assert reply.metrics == pytest.approx({name: float(f"{each:.2g}") for name, each in reply.metrics.items()})
    clear = run.config().model_copy(update={"secure_aggregation": type(run.config().secure_aggregation)()})
    assert sites.join("east", clear).status is Status.REFUSED


def test_a_run_that_began_in_the_clear_gets_no_sums_once_the_sites_demand_the_secure_sum():
    sites = table_hospitals("binary", IN_THE_CLEAR)
    run = sites.submit(table_study("binary"))
    sites.edit({"policy.secure_aggregation": True, "policy.roster_path": "roster.toml"})
    with raises("sites-missing", "secure_aggregation"):
        sites.work(run, "assess")
