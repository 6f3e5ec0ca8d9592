"""A personalised method is scored with the sites' own models, and its baselines on the very same examples."""

from collections import defaultdict
from pathlib import Path
from typing import ClassVar

import pytest

import umbel
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, PROVIDER_DP, SEEDED, blobs, simulate
from tests.support.studies import forge, planned, quick_study
from tests.support.tables import experiment, write_table
from tests.support.tables import study as patients
from tests.support.tasks import Blobs

DITTO = {"FedAvg": {}, "Ditto": {"algorithm.name": "ditto"}}
SCORED = defaultdict(set)


class Watched(Blobs):
    row: str = ""

    def score(self, model, batch):
        SCORED[self.row] |= set(batch[2].tolist())
        return super().score(model, batch)


class OwnModels(umbel.Query):
    own_models: ClassVar[bool] = True

    def parts(self, model):
        return {}

    def answer(self, question, site):
        return {}

    def finish(self, state, total, server):
        return {}


def settings(lines):
    return [line.candidates[0].jobs[0].asked for line in lines]


def test_ditto_has_its_personal_score_in_the_column_of_its_baseline():
    rows = {name: keys | {"task.row": name} for name, keys in DITTO.items()}
    plain, ditto = quick_study({"task.name": f"{__name__}:Watched", "rounds": 2}, rows=rows, table={"metric": "loss"})
    alone = simulate({"rounds": 2, "algorithm.name": "ditto", "clients.holdout": 0.2, "clients.stratify": True})
    best = min(alone.metrics, key=lambda line: line["site_val_loss"])
    assert plain["site_test_loss"] != ditto["site_test_loss"] == best["site_test_loss"]
    assert ("test_loss" in plain | ditto, plain["notes"], "own model" in ditto["notes"]) == (False, "", True)
    assert SCORED["FedAvg"] == SCORED["Ditto"]


@pytest.mark.parametrize(
    "keys",
    [
        *({"algorithm.name": name} for name in ("ditto", "fedper", "fedrep", "fedbn")),
        {"task.model": "personal"},
        {"lora": {"rank": 2, "adapters": 2}},
        {"query.name": f"{__name__}:OwnModels"},
        {"tune": {"algorithm.name": ["ditto", "fedavg"]}},
    ],
    ids=str,
)
@pytest.mark.parametrize("when", ["best", "last"])
def test_every_way_to_own_models_has_all_rows_scored_at_the_sites(keys, when):
    lines = planned(rows={"plain": {}, "personal": keys}, table={"round": when})
    assert [line.candidates[0].has_own_models for line in lines] == [False, True]
    for config in settings(lines):
        assert (config.clients.holdout, config.evaluate.sites, config.evaluate.validation) == (0.2, True, 0)


def test_one_rows_holdout_serves_all_and_a_private_row_holds_out_the_same_examples():
    rows = {"FedAvg": {}, "Ditto": {"algorithm.name": "ditto", "clients.holdout": 0.4}, "private": CLIENT_DP}
    assert {(each.clients.holdout, each.clients.stratify) for each in settings(planned(rows=rows))} == {(0.4, False)}
    with raises("nothing-held-out", "FedAvg"):
        planned(rows=rows | {"FedAvg": {"clients.holdout": 0}})


@pytest.mark.slow
def test_a_row_on_other_examples_is_not_ranked():
    rows = DITTO | {"Pooled": {"clients.count": 1}}
    rows["Private"] = PROVIDER_DP | SEEDED | {"privacy.accountant": "rdp"}
    found = quick_study({"clients.holdout": 0.5}, rows=rows, table={"metric": "loss"})
    assert [("not ranked" in line["notes"], line["runs"]) for line in found] == [(False, 1)] * 2 + [(True, 1)] * 2
    assert any(line["best"] for line in found[:2])
    assert ("clients.count" in found[2]["notes"], found[2]["best"], found[3]["best"]) == (True, False, False)


@pytest.mark.parametrize("link", ["uplink", "downlink"])
@pytest.mark.slow
def test_the_traffic_to_a_target_leaves_out_the_scoring_at_the_sites(link):
    changes = {"rounds": 3, "clients.per_round": 2, "clients.holdout": 0.2, f"{link}.codec": "topk"}
    unscored = simulate(changes | {"clients.stratify": True}).metrics
    quick_study(changes, table={"metric": "site_test_loss"})
    forge("all/all/seed=0", site_test_loss=0.0)
    (line,) = quick_study(changes, table={"metric": "site_test_loss", "target": 0})
    assert line["MB_to_target"] == pytest.approx(sum(each["bytes_up"] + each["bytes_down"] for each in unscored) / 1e6)


def test_a_baseline_that_runs_alone_is_the_run_that_the_whole_table_needs():
    (first,) = quick_study(rows=DITTO, only=["FedAvg"])
    assert quick_study(rows=DITTO)[0]["site_test_accuracy"] == first["site_test_accuracy"]
    assert not Path("study/outdated").exists()


def test_a_stored_study_keeps_its_runs_and_never_shows_the_global_score_as_dittos(monkeypatch):
    with monkeypatch.context() as stored:  # its runs were scored only at the server
        stored.setattr("umbel.studies.plan.scored_at_sites", lambda jobs, picks: jobs)
        quick_study(rows=DITTO)
    plain, ditto = quick_study(rows=DITTO)
    assert (Path("study/outdated").exists(), "test_accuracy" in plain) == (False, True)
    assert (ditto["runs"], "test_accuracy" in ditto, "clients.holdout" in ditto["notes"]) == (0, False, True)
    remedied = quick_study(rows=DITTO, set={"clients.holdout": 0.2, "evaluate.sites": True})
    assert all("site_test_accuracy" in line for line in remedied)


@pytest.mark.slow
def test_a_backdoor_in_the_global_model_is_not_given_as_dittos():
    attack = {"faults.kind": "backdoor", "faults.share": 0.34}
    plain, ditto = quick_study(attack, rows=DITTO, table={"metric": "backdoor_success"})
    assert ("backdoor_success" in plain, "backdoor_success" in ditto, plain["best"]) == (True, False, False)


def test_a_tables_own_test_rows_serve_and_cross_validation_never_sees_held_out_ones():
    config = experiment(write_table("study.csv", patients()), {"clients.partition": "natural"})
    keys = {"experiment": config, "rows": DITTO, "tune": {"train.lr": [0.1, 0.2]}}
    lines = planned(**keys, table={"round": "last", "folds": 2})
    assert {(each.clients.holdout, each.evaluate.sites) for each in settings(lines)} == {(0, True)}
    with raises("folds-with-holdout"):
        planned(**keys, table={"folds": 2})


@pytest.mark.parametrize(
    ("changes", "metric", "column"),
    [
        ({"clients.holdout": 0.3, "evaluate.sites": True}, "site_test_accuracy", "site_test_accuracy"),
        ({}, "site_test_loss", "site_test_loss"),
        ({}, "test_loss", "test_loss"),
    ],
)
def test_a_metric_may_be_named_as_a_run_logs_it(changes, metric, column):
    (line,) = quick_study(changes, table={"metric": metric})
    assert (line[column] > 0, line["notes"]) == (True, "")


def test_a_validation_metric_is_never_reported():
    with raises("invalid-setting", "'accuracy'"):
        planned(table={"metric": "site_val_accuracy"})


@pytest.mark.slow
def test_a_sweep_says_whose_scores_it_shows():
    plain, ditto = umbel.sweep(blobs({"rounds": 1}), grid={"algorithm.name": ["fedavg", "ditto"]}, out="sweep")
    assert (plain["notes"], "global model" in ditto["notes"]) == ("", True)
