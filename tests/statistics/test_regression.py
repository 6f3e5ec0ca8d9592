"""Newton's method across sites, against statsmodels and lifelines on the pooled rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from lifelines import CoxPHFitter
from sklearn.linear_model import LogisticRegression

import umbel
from tests.support.errors import raises
from tests.support.regression import assert_same_fit, exact_study, fit_of, random_table, solved, terms_of
from tests.support.runs import EXAMPLE_DP
from umbel.common.config.settings import read_toml
from umbel.experiment import load_experiment
from umbel.statistics.regression.families import Cox
from umbel.tasks.context import build_task
from umbel.tasks.tabular import TabularTask

INPUTS = "age + dose + smoker + C(stage)"
TIGHT = {"tol": 1e-13}
SURVIVAL = {"task.kind": "survival", "task.target": None, "task.time": "time", "task.event": "died"}
COUNT = {"task.kind": "count", "task.target": "visits", "task.exposure": "years"}
LINEAR = {"task.kind": "regression", "task.target": "level"}


def logistic(frame, formula=INPUTS, **options):
    return smf.glm(f"died ~ {formula}", frame, family=sm.families.Binomial()).fit(**TIGHT, **options)


def poisson(frame, formula=INPUTS, **options):
    model = smf.glm(f"visits ~ {formula}", frame, family=sm.families.Poisson(), exposure=frame.years)
    return model.fit(**TIGHT, **options)


def linear(frame, formula=INPUTS, **options):
    return smf.ols(f"level ~ {formula}", frame).fit(**options)


def cox(frame, **options):
    fitter = CoxPHFitter().fit(
        frame,
        "time",
        "died",
        strata=["site"],
        formula=INPUTS,
        fit_options={"precision": 1e-12, "r_precision": 1e-16},
        **options,
    )
    return fitter.summary


FAMILIES = {"logistic": ({}, logistic), "poisson": (COUNT, poisson), "linear": (LINEAR, linear)}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_tables_give_the_coefficients_errors_and_intervals_of_statsmodels(family, seed):
    changes, reference = FAMILIES[family]
    frame = random_table(seed)
    fit = solved(frame, changes)
    expected = reference(frame)
    assert_same_fit(fit.estimates, expected.params, expected.bse)
    found = terms_of(fit.estimates).loc[expected.params.index]
    bounds = expected.conf_int() if family == "linear" else np.exp(expected.conf_int())
    np.testing.assert_allclose(found[["lower", "upper"]].astype(float), bounds, rtol=1e-5)
    np.testing.assert_allclose(found.p_value.astype(float), expected.pvalues, rtol=1e-4, atol=1e-100)
    assert (fit.rounds <= 12, fit.estimates.errors, fit.notes) == (True, "model", [])


@pytest.mark.parametrize("seed", range(3))
def test_cox_is_lifelines_stratified_fit_with_efrons_ties(seed):
    frame = random_table(seed).assign(time=lambda rows: np.ceil(rows.time * 5))
    expected = cox(frame)
    assert_same_fit(solved(frame, SURVIVAL).estimates, expected["coef"], expected["se(coef)"])


def test_several_classes_are_each_fitted_against_the_first():
    frame = random_table(1)
    fit = solved(frame, {"task.target": "stage", "task.features": ["age", "died"]})
    expected = smf.mnlogit("code ~ age + died", frame.assign(code=pd.factorize(frame.stage, sort=True)[0])).fit(disp=0)
    for equation, name in enumerate(["II against I", "III against I"]):
        own = fit.estimates.model_copy(update={"terms": [each for each in fit.estimates.terms if each.outcome == name]})
        assert_same_fit(own, expected.params[equation], expected.bse[equation])


def with_visits(frame):
    return frame.assign(patient=frame.groupby("site").ngroup() * 1000 + frame.groupby("site").cumcount() // 3)


@pytest.mark.parametrize("site_intercepts", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_repeated_patients_get_errors_that_are_clustered_by_patient(family, site_intercepts):
    changes, reference = FAMILIES[family]
    frame = with_visits(random_table(5))
    fit = solved(frame, changes | {"task.provider_column": "patient", "task.site_intercepts": site_intercepts})
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": frame.patient, "use_correction": False}}
    expected = reference(frame, f"{INPUTS} + C(site)" if site_intercepts else INPUTS, **clustered)
    shared = [name for name in expected.params.index if not (site_intercepts and name.startswith(("C(site)", "Int")))]
    assert_same_fit(fit.estimates, expected.params[shared], expected.bse[shared])
    assert fit.estimates.errors == "robust"


def test_cox_errors_are_clustered_by_patient_as_in_lifelines():
    frame = with_visits(random_table(6))
    expected = cox(frame, cluster_col="patient")
    fit = solved(frame, SURVIVAL | {"task.provider_column": "patient"})
    assert_same_fit(fit.estimates, expected["coef"], expected["se(coef)"])


def test_with_ties_the_rows_scores_add_up_to_the_score():
    generator = np.random.default_rng(0)
    targets = np.column_stack([generator.integers(1, 5, 60), generator.random(60) < 0.7]).astype(float)
    found = Cox().derivatives(generator.normal(size=(60, 3)), targets, np.array([[0.3, -0.5, 0.1]]), by_row=True)
    np.testing.assert_allclose(found.row_scores.sum(0), found.score, atol=1e-10)


@pytest.mark.parametrize("family", FAMILIES)
def test_site_intercepts_give_the_fit_with_a_column_for_each_site(family):
    changes, reference = FAMILIES[family]
    frame = random_table(7)
    frame.loc[frame.site == "a", ["died", "visits"]] = 0  # whose own intercept is infinite
    fit = solved(frame, changes | {"task.site_intercepts": True})
    expected = reference(frame if family == "linear" else frame[frame.site != "a"], f"{INPUTS} + C(site)")
    shared = [name for name in expected.params.index if not name.startswith(("C(site)", "Intercept"))]
    assert_same_fit(fit.estimates, expected.params[shared], expected.bse[shared])


def test_overdispersed_and_large_counts_get_robust_errors():
    frame = random_table(8)
    frame["visits"] = np.random.default_rng(0).poisson(5000 * frame.years * np.exp(frame.level / frame.level.std()))
    expected = poisson(frame, cov_type="HC0")
    assert_same_fit(solved(frame, COUNT).estimates, expected.params, expected.bse)


def test_the_ridge_penalty_is_scikit_learns_and_gives_no_errors():
    frame = random_table(9).assign(twin=lambda rows: 2 * rows.age)
    fit = solved(frame, {"task.penalty": 5, "task.features": ["age", "dose", "twin"]})
    inputs = frame[["age", "dose", "twin"]]
    ridge = LogisticRegression(C=1 / 5, tol=1e-12, solver="newton-cg").fit(
        (inputs - inputs.mean()) / inputs.std(), frame.died
    )
    found = terms_of(fit.estimates)
    np.testing.assert_allclose(
        found.coefficient[inputs.columns].astype(float), ridge.coef_[0] / inputs.std(), rtol=1e-6
    )
    assert found[["standard_error", "lower", "upper", "p_value"]].isna().all(axis=None)


def test_missing_cells_are_filled_in_and_the_complete_cases_stand_beside():
    frame = random_table(10)
    frame.loc[frame.index % 5 == 0, "age"] = np.nan
    frame.loc[frame.index % 7 == 0, "stage"] = None
    fit = solved(frame, {})
    filled = logistic(frame.fillna({"age": frame.age.mean(), "stage": "x"}))
    renamed = {"C(stage)[T.x]": "C(stage)[T.(missing)]"}
    assert_same_fit(fit.estimates, filled.params.rename(renamed), filled.bse.rename(renamed))
    complete = logistic(frame.dropna())
    assert_same_fit(fit.complete_cases, complete.params, complete.bse)
    assert f"{len(frame.dropna())} of the {len(frame)} rows are complete" in fit.notes[0]


def test_a_missing_level_that_cannot_be_estimated_stops_nothing():
    frame = random_table(11).assign(ward=lambda rows: np.where(rows.index % 2, "east", "west"))
    frame.loc[frame.index % 9 == 0, ["stage", "ward"]] = None  # collinear with each other
    frame["sex"] = np.where(frame.index % 3, "f", "m")
    frame.loc[frame.index[frame.died == 1][0], "sex"] = None  # separated
    fit = solved(frame, {"task.features": ["stage", "ward", "sex"]})
    assert [each.column for each in fit.estimates.terms if each.category == "(missing)"] == ["stage"]


@pytest.mark.parametrize(
    ("column", "changes", "code"),
    [
        (lambda rows: np.where((rows.died == 0) & (rows.index % 9 == 0), "rare", "usual"), {}, "separation"),
        (lambda rows: np.where((rows.died == 0) & (rows.index % 9 == 0), "b", "a"), SURVIVAL, "separation"),
        (lambda rows: 1 * ((rows.died == 0) & (rows.index % 9 == 0)), {}, "separation"),
        (lambda rows: 1 * ((rows.died == 0) & (rows.index % 9 == 0)), SURVIVAL, "separation"),
        (lambda rows: 1 * ((rows.visits == 0) & (rows.index % 2 == 0)), COUNT, "separation"),
        (lambda rows: rows.died * 10 + rows.index % 10, {}, "separation"),
        (lambda rows: rows.age * 12 + rows.dose, {}, "collinear"),
        (lambda rows: rows.stage.str.lower(), LINEAR, "collinear"),
        (lambda rows: rows.site.map(ord), SURVIVAL, "collinear"),
        (lambda rows: rows.site.map(ord), {"task.site_intercepts": True}, "collinear"),
    ],
)
def test_separation_and_collinearity_stop_with_the_columns_name(column, changes, code):
    frame = random_table(12).assign(trouble=column)
    with raises(code, "'trouble'"):
        solved(frame, changes | {"task.features": ["age", "dose", "stage", "trouble"]})


def test_a_strong_input_and_a_wild_outlier_are_no_separation():
    frame = random_table(13)
    frame["marker"] = 4 * frame.died + np.random.default_rng(0).normal(size=len(frame))
    frame.loc[frame.died.idxmax(), "marker"] = 300
    expected = logistic(frame, "marker")
    assert_same_fit(solved(frame, {"task.features": ["marker"]}).estimates, expected.params, expected.bse)


@pytest.mark.parametrize("masked", [False, True])
def test_a_default_run_exports_the_fit_and_predicts_with_it(masked):
    frame = random_table(0)
    frame.loc[frame.index % 7 == 0, "stage"] = None
    run = umbel.simulate(exact_study(frame, {"secure_aggregation.enabled": masked}))
    expected = logistic(filled := frame.fillna({"stage": "x"}))
    table = pd.read_csv(umbel.export(run) / "coefficients.csv")
    assert list(table)[3:] == ["coefficient", "odds_ratio", "standard_error", "lower", "upper", "p_value"]
    assert table.query("column == 'smoker'").odds_ratio.item() == pytest.approx(np.exp(expected.params["smoker"]))
    assert table.query("category == 'I'").iloc[0, 3:].fillna(-1).tolist() == [0, 1, -1, -1, -1, -1]
    predicted = pd.read_csv(umbel.predict(run, "study.csv")[0])["probability 1"]
    np.testing.assert_allclose(predicted, expected.predict(filled), atol=1e-5)
    assert (run.stopped, len(run.metrics)) == ("", fit_of(run).rounds)


def test_a_fit_that_is_cut_short_has_no_ratios_and_resumes_to_the_same_bits():
    study = exact_study(random_table(1), {"task.test_share": 0.3, "task.solver": "newton"})
    whole = umbel.simulate(study, out="whole")
    cut = umbel.simulate(study, overrides={"rounds": 2}, out="cut")
    assert "not done" in cut.stopped
    assert pd.read_csv(umbel.export(cut) / "coefficients.csv").odds_ratio.isna().all()
    resumed = umbel.resume(cut, overrides={"rounds": 50})
    assert Path("cut/coefficients.csv").read_text() == Path("whole/coefficients.csv").read_text()
    assert resumed.metrics[-1]["test_auroc"] == whole.metrics[-1]["test_auroc"] > 0.6
    assert len(umbel.resume(whole).metrics) == len(whole.metrics)
    assert json.loads(Path("whole/sites.json").read_text())["overall"]["metrics"]["auroc"]["low"] > 0.5


PUBLIC = {"task.ranges": {"age": [20, 90]}, "task.classes": ["0", "1"], "task.features": ["age"]}


@pytest.mark.parametrize(
    ("changes", "solver"),
    [
        ({"rounds": 1}, "newton"),
        ({"train.device": "cpu"}, "newton"),
        ({"train.lr": 0.01}, None),
        ({"task.model": "mlp"}, None),
        ({"algorithm.name": "scaffold"}, None),
        ({"clients.per_round": 2}, None),
        (PUBLIC | {"privacy.unit": "client", "privacy.clip": 1.0, "privacy.noise_multiplier": 1.0}, None),
    ],
)
def test_newton_is_the_default_unless_the_experiment_asks_for_training(changes, solver):
    config = load_experiment(exact_study(random_table(0), changes)).config
    assert config.task.options.get("solver") == solver
    assert config.rounds == (50 if solver else 10)


def test_newton_is_refused_with_privacy_or_a_rate_and_a_penalty_without_it():
    frame = random_table(0)
    for changes in ({"train.lr": 0.5}, PUBLIC | EXAMPLE_DP):
        with raises("unsound-combination", "Newton"):
            load_experiment(exact_study(frame, changes | {"task.solver": "newton"}))
    with raises("idle-key", "task.penalty"):
        load_experiment(exact_study(frame, {"task.penalty": 1, "train.lr": 0.5}))


def test_a_table_too_wide_for_newton_is_trained_or_if_asked_for_refused(monkeypatch):
    monkeypatch.setattr("umbel.statistics.regression.newton.MOST_COLUMNS", 5)
    study = exact_study(random_table(0), {"task.test_share": 0.2, "rounds": 1})
    assert read_toml(umbel.simulate(study).folder / "config.toml")["task"]["solver"] == "sgd"
    with raises("too-large", "task.solver=sgd"):
        umbel.simulate(study, overrides={"task.solver": "newton"})


@pytest.mark.parametrize("changes", [SURVIVAL, {"task.site_intercepts": True}], ids=["cox", "site-intercepts"])
def test_a_count_of_sites_does_not_replace_the_tables_own_strata(changes):
    frame = random_table(0)
    counted = exact_study(frame, changes | {"clients.count": frame.site.nunique()})
    assert load_experiment(counted).config.clients.partition == "natural"


def test_a_column_that_only_groups_the_results_moves_no_row_into_the_test_split():
    def tested(changes):
        keys = {"task.features": ["age", "dose"], "task.test_share": 0.3} | changes
        task = build_task(load_experiment(exact_study(random_table(0), keys)).config)
        return task.rows_of("test").frame.index.tolist()

    assert tested({}) == tested({"task.by": "smoker"}) == tested({"task.subgroups": ["stage"]})


class OwnLoss(TabularTask):
    def loss(self, model, batch):
        return 2 * super().loss(model, batch)


@pytest.mark.parametrize("keys", [{"model": "trees"}, {"solver": "newton"}], ids=str)
def test_a_solver_refuses_a_task_whose_own_loss_it_would_ignore(keys):
    with raises("solver-with-own-training", "loss"):
        OwnLoss(target="died", **keys).resolved()
