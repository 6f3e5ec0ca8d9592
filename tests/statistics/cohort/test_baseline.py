import itertools

import numpy as np
import pandas as pd
import pytest

from tests.support.cohorts import characteristic, cohort_of, trial
from tests.support.errors import raises
from umbel.statistics.cohort import baseline
from umbel.statistics.cohort.outline import Variable


def mahalanobis(one, other):
    """Yang and Dalton's formula as they give it, without the first level."""
    p, q = (each.value_counts(normalize=True).sort_index().to_numpy()[1:] for each in (one, other))
    covariance = (np.diag(p) - np.outer(p, p) + np.diag(q) - np.outer(q, q)) / 2
    return np.sqrt((p - q) @ np.linalg.inv(covariance) @ (p - q))


def cohen(one, other):
    return abs(one.mean() - other.mean()) / np.sqrt((one.var() + other.var()) / 2)


@pytest.mark.parametrize("arms", [("a", "b"), ("a", "b", "c")])
def test_the_table_equals_pandas_on_the_rows_that_the_study_uses(arms):
    frame = trial(arms=arms)
    frame["age"] += 1e9  # a large mean must cost no precision
    for seed, name in enumerate(["age", "stage", "smoker", "arm", "died"]):
        frame.loc[frame.sample(20, random_state=seed).index, name] = np.nan
    cohort = cohort_of(frame, {"task.target": "died", "task.by": "arm"})
    used = frame.dropna(subset="died")
    parts = [*(own for _, own in used.groupby("arm")), used[used.arm.isna()]]
    assert [(each.name, each.rows) for each in cohort.groups] == list(zip([*arms, None], map(len, parts), strict=True))
    assert (cohort.rows, cohort.left_out, cohort.complete_rows) == (280, 20, len(used.dropna()))
    assert cohort.outcomes == {"0": (used.died == 0).sum(), "1": used.died.sum()}
    age, stage = characteristic(cohort, "age"), characteristic(cohort, "stage")
    for own, ages, stages in zip(
        [used, *parts], [age.overall, *age.groups], [stage.overall, *stage.groups], strict=True
    ):
        assert (ages.mean, ages.std) == pytest.approx((own.age.mean(), own.age.std()), abs=1e-5)
        assert ages.quartiles == pytest.approx(own.age.quantile([0.25, 0.5, 0.75]).tolist(), abs=1e-5)
        assert (ages.missing, stages.missing) == (own.age.isna().sum(), own.stage.isna().sum())
        percents = {level: share.percent for level, share in stages.levels.items()}
        assert percents == pytest.approx((100 * own.stage.value_counts(normalize=True)).to_dict())
    for name, distance in (("age", cohen), ("stage", mahalanobis), ("smoker", mahalanobis)):
        pairs = [distance(one[name], other[name]) for one, other in itertools.combinations(parts[:-1], 2)]
        found = characteristic(cohort, name)
        assert (found.smd, found.largest_smd) == pytest.approx((np.mean(pairs), max(pairs)), abs=1e-6)


def test_the_groups_are_the_classes_in_the_users_order_or_the_sites_or_none():
    frame = trial()
    classes = cohort_of(frame, {"task.target": "arm", "task.classes": ["placebo", "drug"]})
    assert list(classes.outcomes) == [each.name for each in classes.groups] == ["placebo", "drug"]
    sites = cohort_of(frame, {"task.site_column": "stage", "task.by": "Stage"})
    assert {each.name: each.rows for each in sites.groups} == frame.stage.value_counts().to_dict()
    assert cohort_of(frame, {"task.target": "age", "task.kind": "regression"}).groups == []


def test_groups_with_no_level_in_common_have_no_difference_of_zero():
    frame = pd.DataFrame({"arm": ["a", "b"] * 5, "pill": ["red", "blue"] * 5, "dose": [0.1, 0.7] * 5})
    assert [each.smd for each in cohort_of(frame, {"task.by": "arm"}).baseline] == [None, None]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"task.by": "age"}, "too-many-groups"),
        ({"task.by": "stage", "task.provider_column": "stage"}, "bad-groups"),
        ({"task.by": "stage", "task.site_column": "stage", "secure_aggregation.enabled": True}, "bad-groups"),
    ],
)
def test_a_column_that_makes_no_groups_is_refused(changes, code):
    with raises(code, "task.by"):
        cohort_of(trial(), changes)


def test_a_small_total_is_hidden_with_another_level_and_the_other_percentages_stay_right():
    variable = Variable(name="stage", kind="category", levels=("I", "II", "III"))
    counts = np.array([[70, 28, 2, 0], [50, 30, 20, 0], [0, 0, 0, 0]])
    found = baseline.characteristic(variable, counts, counts.sum(1), least=5)
    for summary, percent in zip([found.overall, *found.groups], [60, 70, 50], strict=True):
        assert (summary.levels["I"].percent, summary.levels["II"], summary.levels["III"]) == (percent, None, None)
    assert found.smd is None
