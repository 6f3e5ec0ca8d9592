"""A simulation's threshold, curves, subgroups, external sites and paired differences, held to scikit-learn."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import precision_score, recall_score, roc_auc_score

import umbel
from tests.support.errors import raises
from tests.support.scored_sites import ward
from umbel.common.config.overrides import apply_overrides
from umbel.metrics.performance import read_performance
from umbel.server.folder import RunFolder
from umbel.server.resuming import stored_experiment

SEXES = ("=female", "<male>")  # which a spreadsheet and a browser would act on


def table():
    frame = pd.concat([ward(number, 250).assign(hospital=name) for number, name in enumerate("abc")], ignore_index=True)
    sex = np.resize([*SEXES * 5, None], len(frame))
    return frame.assign(sex=sex, patient=np.arange(len(frame)))


def simulate(changes=None, out="run"):
    table().to_csv("table.csv", index=False)
    task = {"name": "tabular", "path": "table.csv", "target": "disease", "features": ["age", "marker"]}
    study = {
        "rounds": 2,
        "task": task | {"site_column": "hospital", "provider_column": "patient"},
        "clients": {"partition": "natural"},
        "train": {"lr": 1.0, "batch_size": 128},
        "simulation": {"engine": "local"},
    }
    return umbel.simulate(apply_overrides(study, changes or {}), out=out)


def predictions(run, out="predictions"):
    (path,) = umbel.predict(run, "table.csv", out=out)
    return pd.read_csv(path)


def test_a_default_run_has_intervals_and_curves_and_names_its_threshold_everywhere(command):
    run = simulate({"clients.partition": "iid", "clients.count": 2})
    with raises("site-has-trained"):  # its rows were dealt to the made-up sites
        umbel.evaluate(run, external="c")
    stored = read_performance(run.folder)
    assert (stored.threshold.value, stored.threshold.rule, stored.sites) == (0.5, "default", [])
    for name, each in stored.metrics.items():
        assert each.value == pytest.approx(run.metrics[-1][f"test_{name}"], rel=1e-5)
        assert name == "calibration_error" or each.low < each.value < each.high
    across, up = zip(*stored.roc, strict=True)
    assert np.trapezoid(up, across) == pytest.approx(stored.metrics["auroc"].value, abs=1e-3)
    for name in ("roc.svg", "calibration.svg"):
        assert f"n = {stored.n}" in "".join(ElementTree.parse(run.folder / name).getroot().itertext())
    exported = umbel.export(run, out="model")
    assert "threshold is 0.5" in (exported / "model_card.md").read_text()
    assert json.loads((exported / "preprocessing.json").read_text())["threshold"]["value"] == 0.5
    assert "threshold is 0.5" in command("evaluate", "run")[1]


def test_a_left_out_site_is_scored_on_all_its_rows_at_the_set_threshold_and_by_subgroup():
    changes = {"task.threshold": 0.3, "task.subgroups": ["sex"], "clients.sites": ["a", "b"], "evaluate.sites": True}
    run = simulate(changes)
    own = {name: (run.folder / name).read_bytes() for name in ("sites.json", "performance.json", "subgroups.csv")}
    assert json.loads(own["sites.json"])["threshold"] == {"value": 0.3, "rule": "set", "positive": "1"}
    rows = table().join(predictions(run).drop(columns="patient")).query("hospital == 'c'")
    assert (rows.prediction == (rows["probability 1"] > 0.3)).all()

    found = umbel.evaluate(run, external=["c"])
    assert found["external_auroc"] == pytest.approx(roc_auc_score(rows.disease, rows["probability 1"]), abs=1e-5)
    assert found["external_auroc_low"] < found["external_auroc"] < found["external_auroc_high"]
    assert found["external_ppv"] == pytest.approx(precision_score(rows.disease, rows.prediction), abs=1e-5)
    assert found["external_npv"] == pytest.approx(precision_score(rows.disease, rows.prediction, pos_label=0), abs=1e-5)
    stored = read_performance(run.folder / "evaluations/external-c")
    assert (stored.n, stored.external, len(stored.subgroups)) == (250, True, 3)
    for each in stored.subgroups:
        part = rows[rows.sex.isna() if each.level is None else rows.sex == each.level]
        assert each.n == len(part)
        assert each.metrics["sensitivity"].value == pytest.approx(recall_score(part.disease, part.prediction), abs=1e-5)
    with (run.folder / "subgroups.csv").open() as file:
        assert {row["subgroup"] for row in csv.DictReader(file)} == {"'=female", "<male>", "(missing)"}

    table().query("hospital == 'c'").to_csv("third.csv", index=False)
    assert umbel.evaluate(run, overrides={"task.path": "third.csv"}, sites=True) == found
    assert own == {name: (run.folder / name).read_bytes() for name in own}
    with raises("site-has-trained", "'a'"):
        umbel.evaluate(run, external=["a"])
    with raises("unknown-site", "'d'"):
        umbel.evaluate(run, external=["d"])


def test_a_later_export_from_a_site_that_trained_is_scored_only_once_the_site_is_named():
    run = simulate({"clients.sites": ["a", "b"]})
    table().to_csv("later.csv", index=False)
    later = {"task.path": "later.csv"}
    with raises("site-has-trained", "--external a --external b"):
        umbel.evaluate(run, overrides=later, sites=True)
    assert not list(run.folder.glob("evaluations/*/sites.json"))

    rows = table().join(predictions(run).drop(columns="patient")).query("hospital == 'a'")
    found = umbel.evaluate(run, overrides=later, external=["a"])
    assert found["external_auroc"] == pytest.approx(roc_auc_score(rows.disease, rows["probability 1"]), abs=1e-5)


def test_a_picked_threshold_rests_on_validation_rows_alone_and_follows_its_model():
    changes = {"task.threshold": "youden", "evaluate.validation": 0.3, "clients.sites": ["a", "b"]}
    run = simulate(changes)
    picked = run.metrics[-1]["threshold"]
    rows = table().join(predictions(run).drop(columns="patient"))
    assert (rows.prediction == (rows["probability 1"] > picked)).all()

    experiment = stored_experiment(RunFolder(run.folder), None)
    names = experiment.training_data().providers[experiment.partition.validation]
    validation = rows[(rows.hospital + "/" + rows.patient.astype(str)).isin(names) & (rows.hospital != "c")]

    def youden(threshold):
        flagged = validation["probability 1"] > threshold
        return flagged[validation.disease == 1].mean() - flagged[validation.disease == 0].mean()

    assert youden(picked) == pytest.approx(max(map(youden, validation["probability 1"])), abs=0.015)
    assert umbel.evaluate(run)["test_sensitivity"] == pytest.approx(run.metrics[-1]["test_sensitivity"])
    card = (umbel.export(run, out="model", overrides={"task.threshold": 0.25}) / "model_card.md").read_text()
    assert "threshold is 0.25" in card
    assert f"own threshold, {picked}" in card


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"task.threshold": "youden"}, "threshold-needs-validation"),
        ({"task.threshold": 1.5}, "invalid-setting"),
        ({"task.threshold": 0.2, "task.target": "grade"}, "threshold-needs-two"),
        ({"task.subgroups": ["age"]}, "bad-subgroup"),
        ({"task.subgroups": ["disease"]}, "bad-subgroup"),
        ({"task.subgroups": ["hospital"]}, "bad-subgroup"),
        ({"task.subgroups": ["sex"], "evaluate.central": False}, "subgroups-unscored"),
    ],
)
def test_what_could_not_be_scored_is_refused_before_training(changes, code):
    with raises(code):
        simulate(changes)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("outcome", "metric"),
    [
        ({"task.kind": "regression", "task.target": "level"}, "rmse"),
        (
            {"task.kind": "survival", "task.target": None, "task.time": "time", "task.event": "status"},
            "c_index_within_sites",
        ),
        ({"task.target": "grade"}, "auroc"),
        ({"task.kind": "count", "task.target": "time", "train": None, "rounds": None}, "mae"),
    ],
)
def test_every_kind_of_outcome_has_subgroups_from_the_sites(outcome, metric):
    stored = read_performance(
        simulate(outcome | {"task.subgroups": ["sex"], "evaluate.sites": True, "rounds": 1}).folder
    )
    assert sum(each.n for each in stored.subgroups) == stored.n
    for each in stored.subgroups[:2]:
        assert each.metrics[metric].low < each.metrics[metric].value < each.metrics[metric].high


def test_models_with_other_inputs_are_paired_alike_at_the_server_and_at_the_sites(command):
    full = simulate(out="full")
    small = simulate({"task.features": ["age"], "task.model": "mlp"}, out="small")
    central = umbel.evaluate(full, against=small)
    assert central["difference_auroc"] == pytest.approx(
        full.metrics[-1]["test_auroc"] - small.metrics[-1]["test_auroc"]
    )
    assert umbel.evaluate(full, against=small, sites=True) == pytest.approx(central, abs=0.02)
    assert "Difference" in command("evaluate", "full", "--against", "full/model.safetensors")[1]
    other = simulate({"seed": 5, "rounds": 1}, out="other")
    for sites in (False, True):
        with raises("other-test-patients"):
            umbel.evaluate(full, against=other, sites=sites)
