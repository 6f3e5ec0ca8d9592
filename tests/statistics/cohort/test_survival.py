import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test
from lifelines.utils import median_survival_times
from statsmodels.duration.survfunc import survdiff

from tests.support.cohorts import SURVIVAL, cohort_of, trial
from tests.support.data import require
from tests.support.errors import raises
from tests.support.runs import ROOT
from umbel.reports.cohort import at_risk_table, baseline_table
from umbel.statistics.cohort.survival import interval_counts, kaplan_meier, merged_counts, public_grid, safe_cuts

BY_ARM = SURVIVAL | {"task.by": "arm"}


def assert_as_lifelines(curve, times, events):
    fitted = KaplanMeierFitter().fit(times, events)
    assert curve.survival == pytest.approx(fitted.survival_function_at_times(curve.times).tolist(), abs=1e-12)
    bands = fitted.confidence_interval_.reindex(curve.times, method="ffill").to_numpy()
    assert np.transpose([curve.lower, curve.upper]) == pytest.approx(bands, abs=1e-9)
    medians = [np.inf if each is None else each for each in (curve.median, curve.median_lower, curve.median_upper)]
    assert medians == [fitted.median_survival_time_, *median_survival_times(fitted.confidence_interval_).iloc[0]]


@pytest.mark.parametrize("seed", range(3))
def test_exact_curves_and_the_test_of_three_groups_equal_lifelines(seed):
    frame = trial(90, seed, arms=("a", "b", "c"))
    frame["days"] //= 30  # for ties, and for times of zero
    survival = cohort_of(frame, BY_ARM).survival
    header, rows = at_risk_table(survival)
    for curve, row, (_, own) in zip(survival.curves, rows, frame.groupby("arm"), strict=True):
        assert_as_lifelines(curve, own.days, own.died)
        assert row[1:] == [str((own.days >= float(time)).sum()) for time in header[1:]]
    expected = multivariate_logrank_test(frame.days, frame.arm, frame.died)
    test = survival.log_rank
    assert (test.chi_squared, test.p_value) == pytest.approx((expected.test_statistic, expected.p_value))


@pytest.mark.parametrize(
    ("changes", "step"),
    [({"task.time_grid": list(range(90, 1600, 90))}, 90), ({"secure_aggregation.enabled": True}, 10)],
)
def test_curves_on_a_grid_equal_lifelines_on_that_grid(changes, step):
    frame = trial(600)
    survival = cohort_of(frame, BY_ARM | changes).survival
    assert survival.resolution == "grid"
    for curve, (_, own) in zip(survival.curves, frame.groupby("arm"), strict=True):
        assert_as_lifelines(curve, np.ceil(own.days / step) * step, own.died)


@pytest.mark.parametrize(("event", "censored"), [("0", "1"), ("relapse", "well")])
def test_table_one_names_the_events_by_their_own_code(event, censored):
    frame = trial()
    coded = frame.assign(died=np.where(frame.died, event, censored))
    _, rows = baseline_table(cohort_of(coded, SURVIVAL | {"task.event_value": event}))
    assert [f"died = {event}, n (%)", f"{frame.died.sum()} ({100 * frame.died.mean():.1f})"] in rows


def test_patients_beyond_the_grid_stay_at_risk():
    frame = trial()
    (curve,) = cohort_of(frame, SURVIVAL | {"task.time_grid": [100]}).survival.curves
    assert curve.survival == pytest.approx([1 - frame.died[frame.days <= 100].sum() / len(frame)])
    assert (curve.total_events, curve.median) == (frame.died.sum(), None)


@pytest.mark.parametrize("arms", [("a", "b"), ("a", "b", "c", "d")])
def test_the_stratified_test_equals_statsmodels(arms):
    frame = trial(200, arms=arms).assign(centre=np.arange(200) % 5)
    frame["days"] = frame.days * (1 + frame.centre) // 40 + 1
    test = cohort_of(frame, BY_ARM | {"task.site_column": "centre"}).survival.log_rank
    expected = survdiff(frame.days, frame.died, frame.arm, strata=frame.centre)
    assert (test.chi_squared, test.p_value) == pytest.approx(expected)
    assert (test.degrees_of_freedom, test.strata) == (len(arms) - 1, 5)


def test_there_is_no_test_of_the_strata_themselves_or_without_events():
    assert cohort_of(trial(), BY_ARM | {"task.site_column": "arm"}).survival.log_rank is None
    survival = cohort_of(trial().assign(died=0), BY_ARM).survival
    assert (survival.log_rank, set(survival.curves[0].lower)) == (None, {1})


def test_repeated_patients_get_a_curve_but_no_band_and_no_test():
    cohort = cohort_of(trial().assign(patient=np.arange(300) // 2), BY_ARM | {"task.provider_column": "patient"})
    assert (cohort.rows, cohort.patients, cohort.survival.log_rank) == (300, 150, None)
    assert [(bool(each.survival), each.lower) for each in cohort.survival.curves] == [(True, [])] * 2


def test_a_long_merged_interval_gives_no_estimate_and_widens_the_medians_interval():
    frame = trial(2000)
    grid = public_grid(None, 2000)
    counts = interval_counts(frame.days.to_numpy(), frame.died.to_numpy(bool), np.zeros(2000, int), 1, grid)
    curve = kaplan_meier("", grid[[9, 39]], merged_counts(counts, grid, [9, 39])[0], merged=True)
    assert (curve.median_lower, curve.median_upper) == (100, 400)
    assert 100 < curve.median < 400
    frame.loc[frame.days > 400, "died"] = 0
    counts = interval_counts(frame.days.to_numpy(), frame.died.to_numpy(bool), np.zeros(2000, int), 1, grid)
    assert kaplan_meier("", grid[[9, 199]], merged_counts(counts, grid, [9, 199])[0], merged=True).times == [100]


def test_a_grid_must_ascend():
    with raises("invalid-setting", "time_grid"):
        cohort_of(trial(), SURVIVAL | {"task.time_grid": [20, 10]})


@pytest.mark.slow
@pytest.mark.parametrize(("count", "least", "follow_up"), [(200, 1, 3), (40, 1, 3), (300, 5, 2), (2000, 100, 2)])
def test_the_bands_cover_the_truth_also_when_intervals_are_merged(count, least, follow_up):
    """The bands of 500 draws, at the end of the interval nearest to the true median. 40 patients give 20 events."""
    generator = np.random.default_rng(0)
    grid = public_grid(None, 5)
    covered = 0
    for _ in range(500):
        death, end = generator.exponential(1, count), generator.uniform(0, follow_up, count)
        counts = interval_counts(np.minimum(death, end), death <= end, np.zeros(count, int), 1, grid)
        before = np.pad(counts[0].cumsum(1), ((0, 0), (1, 0))).tolist()

        def can_split(first, cut, end, before=before):
            halves = ((first, cut + 1), (cut + 1, end))
            return not any(0 < each[stop] - each[start] < least for each in before for start, stop in halves)

        cuts = safe_cuts(len(grid), can_split) if least > 1 else list(range(len(grid)))
        curve = kaplan_meier("", grid[cuts], merged_counts(counts, grid, cuts)[0])
        place = np.abs(np.array(curve.times) - np.log(2)).argmin()
        covered += curve.lower[place] <= np.exp(-curve.times[place]) <= curve.upper[place]
    assert 0.92 <= covered / 500 <= 0.98


def real_table(name):
    path = Path(os.environ.get("UMBEL_DATA", ROOT.parent / "shared" / "data"), name)
    require(path.is_file(), f"set UMBEL_DATA to a folder with {name}")
    return pd.read_csv(path)


@pytest.mark.slow
def test_the_reference_figures_of_the_lung_and_the_breast_cancer_trial():
    lung = real_table("lung.csv")
    study = {"task.kind": "survival", "task.time": "time", "task.event": "status"}
    (curve,) = cohort_of(lung, study).survival.curves
    assert (curve.median, curve.median_lower, curve.median_upper) == (310, 284, 361)
    places = np.searchsorted(curve.times, [180, 365, 730], "right") - 1
    assert np.array(curve.survival)[places] == pytest.approx([0.721671, 0.409242, 0.115693], abs=1e-6)
    by_sex = cohort_of(lung, study | {"task.by": "sex"}).survival
    assert [each.median for each in by_sex.curves] == [270, 426]
    assert by_sex.log_rank.chi_squared == pytest.approx(10.3267, abs=1e-4)
    assert by_sex.log_rank.p_value == pytest.approx(0.00131, abs=1e-5)
    gbsg = cohort_of(real_table("trials/gbsg.csv"), study | {"task.time": "rfstime", "task.by": "hormon"})
    assert gbsg.survival.log_rank.chi_squared == pytest.approx(8.5648, abs=1e-4)
