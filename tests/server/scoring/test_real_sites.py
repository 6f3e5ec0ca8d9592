"""Thresholds, subgroups, external sites and paired differences at provisioned sites, under their least sizes."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import umbel
from tests.support.errors import raises
from tests.support.provisioned import IN_THE_CLEAR, NAMES
from tests.support.runs import lines
from tests.support.scored_sites import Scored, table_hospitals, table_study, ward
from umbel.common.model.layout import digest
from umbel.common.wire.frames import Action, Instruction, Status
from umbel.metrics.performance import read_performance
from umbel.queries.subgroups import SubgroupScores, without_small_rest
from umbel.server.folder import RunFolder
from umbel.server.scoring.requests import EvaluationRequest, read_differences

QUICK = {"rounds": 1, "train.batch_size": 128, "train.lr": 0.5}


@pytest.fixture(autouse=True)
def fixed_folds(monkeypatch):
    monkeypatch.setattr("umbel.tasks.splits.folds.Folds._folds_of", lambda self, names: np.arange(len(names)) % 10)


def wards(names=NAMES):
    """Each ward has the groups x and y. Only east has z, for 12 patients of whom 3 are tested."""
    tables = {name: ward(number % 3, 600) for number, name in enumerate(names)}
    for table in tables.values():
        table["group"] = np.resize(list("xyy"), len(table))
    tables["east"].loc[[0, 10, 20, 5, 15, 25, 35, 45, 55, 65, 75, 85], "group"] = "z"
    return tables


def test_the_rest_that_subtraction_gives_is_never_small():
    sizes = {0: 50, 1: 2, 2: 20, 3: 0}
    assert without_small_rest(sizes, [0, 2, 3], lambda rest: sum(map(sizes.get, rest)) >= 5) == [0, 3]
    assert without_small_rest({0: 50, 1: 2}, [0], lambda rest: len(rest) > 1) == []


def test_in_the_clear_a_site_keeps_back_a_small_subgroup_and_the_next_and_is_named():
    sites = table_hospitals("binary", IN_THE_CLEAR, wards())
    run = sites.submit(table_study("binary", QUICK | {"task.subgroups": ["group"]}))
    stored = read_performance(run.path)
    x, y, z = stored.subgroups
    assert (z.n, z.metrics, z.left_out) == (None, {}, ["east"])
    assert (x.left_out, y.left_out) == (["east"], [])
    assert stored.n - x.n - y.n >= 5  # all that the coordinator gets by subtraction
    assert y.metrics["auroc"].low < y.metrics["auroc"].value < y.metrics["auroc"].high
    assert "east" in (run.path / "subgroups.csv").read_text()


def test_under_masks_no_sums_of_a_small_subgroup_are_asked_and_the_picked_threshold_is_delivered(monkeypatch):
    asked = []
    build = SubgroupScores.__init__
    monkeypatch.setattr(SubgroupScores, "__init__", lambda *given: asked.append(given[3].levels) or build(*given))
    sites = table_hospitals("binary", {}, wards())
    scored = Scored(monkeypatch)
    changes = {"task.subgroups": ["group"], "task.threshold": "youden", "clients.holdout": 0.4, "task.test_share": 0}
    tables = [pd.read_csv(file.with_name("patients.csv")) for file in sites.files]
    tables[0].loc[[6, 16], "group"] = "z"  # in a fold that the holdout tests on
    tables[0].to_csv(sites.files[0].with_name("patients.csv"), index=False)
    run = sites.submit(table_study("binary", QUICK | changes))
    stored = read_performance(run.path)
    assert [(each.level, each.n is None) for each in stored.subgroups] == [("x", True), ("y", False), ("z", True)]
    assert not {0, 2} & {level for levels in asked for level in levels}

    picked = stored.threshold.value
    outputs, labels = scored.predictions()
    flagged = 1 / (1 + np.exp(-outputs[:, 0])) > picked
    assert picked == run.metrics()[-1]["threshold"] != 0.5
    assert stored.metrics["sensitivity"].value == pytest.approx(flagged[labels == 1].mean(), abs=1e-5)
    assert f"threshold is {picked}" in sites.card("north")
    (delivered,) = sites.files[1].parent.glob("state/models/*")
    (path,) = umbel.predict(delivered, sites.files[1].with_name("patients.csv"))
    rows = pd.read_csv(path)
    assert (rows.prediction == (rows["probability 1"] > picked)).all()


@pytest.mark.parametrize("policy", [{}, IN_THE_CLEAR], ids=["masked", "clear"])
def test_a_site_outside_the_run_scores_all_its_patients_and_trains_nothing(policy, capsys):
    tables = wards([*NAMES, "west"])
    sites = table_hospitals("binary", policy | ({} if policy else {"policy.min_peers": 2}), tables)
    run = sites.submit(table_study("binary", QUICK | {"clients.sites": list(NAMES), "strategy.join_timeout": 0.1}))
    before = run.site_results()
    out = run.path / "evaluations" / "west"
    EvaluationRequest(out=out, external=["west"]).write(run)
    sites.work(run, "evaluate")
    assert run.site_results() == before
    results = RunFolder(out).site_results()
    (path,) = umbel.predict(run.path, sites.files[3].with_name("patients.csv"))
    auroc = results["sites"]["west"]["metrics"]["auroc"]
    exact = roc_auc_score(tables["west"].disease, pd.read_csv(path)["probability 1"])
    assert auroc["value"] == pytest.approx(exact, abs=1e-5 if policy else 0.005)
    assert (list(results["sites"]), results["external"], auroc["low"] < exact < auroc["high"]) == (["west"], True, True)
    assert results["sites"]["west"]["n"] == (600 if policy else None)
    state = sites.files[3].with_name("state")
    assert "train" not in {line["action"] for line in lines(state / "sent.jsonl")}
    (plan,) = state.glob("plans/*.json")
    assert sites.send("west", Instruction(Action.TRAIN, digest([plan.read_bytes()]), 1), b"").status is Status.REFUSED


@pytest.mark.slow
@pytest.mark.parametrize("policy", [{}, IN_THE_CLEAR], ids=["masked", "clear"])
def test_two_runs_are_compared_on_the_sites_patients(policy):
    sites = table_hospitals("binary", policy, wards())
    full = sites.submit(table_study("binary", QUICK), "full")
    small = sites.submit(table_study("binary", QUICK | {"task.features": ["age"]}), "small")
    EvaluationRequest(out=full.path / "paired", against=small.path).write(full)
    sites.work(full, "evaluate")
    found = read_differences(full.path / "paired")
    first, second = (read_performance(run.path).metrics["auroc"] for run in (full, small))
    auroc = found.metrics["auroc"]
    assert (found.sites, auroc.difference) == (list(NAMES), pytest.approx(first.value - second.value, abs=1e-5))
    assert 0 < auroc.high - auroc.low < first.high - first.low  # pairing takes out what the models have in common


@pytest.mark.slow
def test_three_external_sites_approve_a_study_that_only_scores_and_pool_an_exact_fits_results_under_masks(capsys):
    others = ["u", "v", "w"]
    sites = table_hospitals("binary", {"policy.min_peers": 2}, wards([*NAMES, *others]))
    changes = {"clients.sites": list(NAMES), "task.subgroups": ["group"], "train": None, "rounds": None}
    run = sites.submit(table_study("binary", changes | {"strategy.join_timeout": 0.1}))
    sites.edit({"policy.approval": True})
    EvaluationRequest(out=run.path / "outside", external=others).write(run)
    with raises("sites-missing", "approve"):
        sites.work(run, "evaluate")
    umbel.site(sites.files[3], pending=True)
    request = capsys.readouterr().out
    assert [words for words in ("Nothing is trained here", "each value of group") if words not in request] == []
    assert sites.approve() == [0, 0, 0, 1, 1, 1]
    sites.work(run, "evaluate")
    stored = read_performance(run.path / "outside")
    assert (stored.sites, stored.n, [each.n for each in stored.subgroups]) == (others, 1800, [600, 1200])
