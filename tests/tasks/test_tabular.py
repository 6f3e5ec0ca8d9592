"""The tabular task, against scikit-learn and lifelines."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn
from torch.utils.data import TensorDataset

import umbel
from tests.support.backends import watching_the_plain_loop
from tests.support.errors import logged, raises
from tests.support.runs import EXAMPLE_DP
from tests.support.tables import experiment, study, survival_study, train, write_table
from umbel.experiment import load_experiment
from umbel.tasks.context import build_task
from umbel.tasks.tabular.survival import survival_scores

DESCENT = {"rounds": 1, "train.steps": 1, "train.batch_size": 10**6, "task.test_share": 0, "evaluate.central": False}
POOLED = DESCENT | {"clients.count": 1, "train.steps": 800, "train.lr": 1.0}
SURVIVAL = {"task.kind": "survival", "task.target": None, "task.time": "time", "task.event": "status"}


def coefficients(frame, changes):
    umbel.export(train(write_table("study.csv", frame), changes).folder, out="model")
    return pd.read_csv("model/coefficients.csv").fillna({"category": ""}).set_index(["column", "category"])


def test_gradient_descent_gives_coefficients_in_the_columns_units_and_no_ratios():
    frame = study().dropna()
    found = coefficients(frame, POOLED | {"train.momentum": 0.8})
    inputs = pd.get_dummies(frame[["age", "marker", "smoker"]], drop_first=True)
    fit = LogisticRegression(C=1e12, tol=1e-10, solver="newton-cg").fit(inputs, frame.ill)
    names = [("age", ""), ("marker", ""), ("smoker", "former"), ("smoker", "never"), ("(intercept)", "")]
    assert found.coefficient[names].tolist() == pytest.approx([*fit.coef_[0], *fit.intercept_], abs=2e-3)
    assert found[["odds_ratio", "standard_error", "lower", "upper", "p_value"]].isna().all(axis=None)


@pytest.mark.parametrize("sites", ["a", "abcd"], ids=["in the plain loop", "vectorised"])
def test_weight_decay_leaves_the_intercept_alone_as_scikit_learn_does(sites):
    frame = study(600).dropna().drop(columns="smoker")
    frame["ill"] *= frame.index % 7 == 0
    changes = {"rounds": 6, "train.steps": 30, "train.lr": 2.0, "train.weight_decay": 0.05}
    twins = pd.concat([frame.assign(hospital=name) for name in sites])  # alike, so that the local steps don't drift
    with watching_the_plain_loop() as looped:
        run = train(write_table("study.csv", twins), DESCENT | changes | {"task.accept": ["doubled-rows"]})
    assert bool(looped) == (len(sites) == 1)
    inputs = twins[["age", "marker"]]
    fit = LogisticRegression(C=1 / (0.05 * len(twins))).fit((inputs - inputs.mean()) / inputs.std(), twins.ill)
    assert run.model().bias.item() == pytest.approx(fit.intercept_[0], abs=2e-3)


def test_federated_gradient_descent_reaches_least_squares():
    frame = study().dropna().drop(columns="smoker")
    changes = DESCENT | {"task.kind": "regression", "task.target": "marker", "rounds": 40, "train.lr": 0.9}
    fit = LinearRegression().fit(frame[["age", "ill"]], frame.marker)
    assert coefficients(frame, changes).coefficient.tolist() == pytest.approx([*fit.coef_, fit.intercept_], abs=1e-4)


@pytest.mark.parametrize("stratified", [True, False])
def test_cox_is_stratified_by_site_and_takes_ties_as_efron_does(stratified):
    frame = survival_study().drop(columns="smoker")
    assert frame[frame.status == 1].duplicated(["hospital", "time"]).any()
    found = coefficients(frame, SURVIVAL | (DESCENT | {"rounds": 30, "train.lr": 1.0} if stratified else POOLED))
    fit = CoxPHFitter().fit(
        frame if stratified else frame.drop(columns="hospital"),
        "time",
        "status",
        strata=["hospital"] * stratified or None,
    )
    assert np.exp(found.coefficient).tolist() == pytest.approx(fit.hazard_ratios_.tolist(), rel=1e-4)


def test_concordance_is_harrells():
    frame = survival_study()
    expected = concordance_index(frame.time, -frame.age, frame.status)
    found = survival_scores(*(frame[name].to_numpy(float, copy=True) for name in ("age", "time", "status")))
    assert found["c_index"] == pytest.approx(expected)


@pytest.mark.parametrize("changes", [{}, {"task.target": "smoker"}], ids=["two classes", "three"])
def test_predictions_follow_from_the_exported_files_alone(changes):
    from safetensors.numpy import load_file

    frame = study()
    run = train(write_table("study.csv", frame), changes).folder
    umbel.export(run, out="model")
    fresh = study(9, seed=5)[frame.columns[::-1]]
    umbel.predict(run, write_table("new.csv", fresh.drop(columns=changes.get("task.target", "ill"))), out="predicted")
    inputs = []
    for each in json.loads(Path("model/preprocessing.json").read_text())["inputs"]:
        cells = fresh[each["name"]]
        scaled = [((cells - each["mean"]) / each["scale"]).fillna(0)] if "mean" in each else []
        inputs += scaled or [cells == label for label in each["categories"]]
    model = load_file("model/model.safetensors")
    logits = np.column_stack(inputs).astype(float) @ model["weight"].T + model["bias"]
    odds = np.exp(np.column_stack([np.zeros(9), logits]) if logits.shape[1] == 1 else logits)
    found = pd.read_csv("predicted/predictions.csv").filter(like="probability").to_numpy()
    np.testing.assert_allclose(found, odds / odds.sum(1, keepdims=True), atol=1e-5)


def test_a_patient_stays_on_one_side_and_test_rows_shape_no_statistic():
    frame = study().assign(patient=np.arange(240) // 9, visit=np.random.default_rng(0).permutation(240))
    keys = {"task.provider_column": "patient", "task.accept": ["id-as-input:visit"]}
    config = load_experiment(experiment(write_table("study.csv", frame), keys)).config
    task = build_task(config)
    training, test = (set(task.load(split).providers) for split in ("train", "test"))
    assert (len(training | test), training & test) == (81, set())  # each hospital has a patient 0 of its own
    mean = next(each.mean for each in task.statistics if each.name == "visit")
    assert mean == pytest.approx(task.rows().examples.visit.mean())
    assert mean != pytest.approx(frame.visit.mean())


def test_under_privacy_only_public_ranges_are_used():
    path = write_table("study.csv", study())
    with raises("no-public-columns", "task.ranges"):
        train(path, EXAMPLE_DP)
    public = {"task.ranges": {"age": [30, 80], "marker": [2, 8]}, "task.classes": ["0", "1"]}
    run = train(path, EXAMPLE_DP | public | {"train.steps": 10})
    assert "statistics" not in (run.folder / "config.toml").read_text()
    assert run.metrics[-1]["test_auroc"] > 0.75


class OwnTable(umbel.TableTask):
    def rows(self):
        frame = pd.read_csv(self.path)
        return umbel.Data(frame.drop(columns=["hospital", "ill"]), sites=frame.hospital.to_numpy(str))

    def build_model(self):
        return nn.Linear(self.preprocessing.width, 2)

    def load(self, split):
        frame = pd.read_csv(self.path)
        examples = TensorDataset(self.preprocessing.apply(frame), torch.tensor(frame.ill.to_numpy()))
        return umbel.Data(examples, sites=frame.hospital.to_numpy(str))

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def test_a_users_own_task_gets_the_shared_preprocessing():
    frame = study()
    run = umbel.simulate({"rounds": 2, "task": {"name": OwnTable, "path": write_table("study.csv", frame)}})
    umbel.export(run.folder, out="model")
    age = json.loads(Path("model/preprocessing.json").read_text())["inputs"][0]
    assert (age["mean"], age["scale"]) == pytest.approx((frame.age.mean(), frame.age.std()))


def test_the_positive_class_is_named_and_values_far_from_the_mean_are_warned_of(caplog):
    frame = study().assign(ill=lambda rows: rows.ill.map({0: "stayed home", 1: "readmitted"}))
    run = train(write_table("words.csv", frame)).folder
    assert "The positive class is readmitted." in (umbel.export(run) / "model_card.md").read_text()
    assert not logged(caplog, "values-far-from-mean")
    umbel.predict(run, write_table("new.csv", frame[:1].assign(age=frame.age * 365)))
    assert "'age'" in logged(caplog, "values-far-from-mean")[0]
