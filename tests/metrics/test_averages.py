import numpy as np
import pytest
from scipy.special import expit
from statsmodels.stats.proportion import proportion_confint

from umbel.metrics.averages import weighted_mean
from umbel.metrics.performance import Metric


def test_equal_sets_narrow_the_interval_by_the_root_of_their_number():
    mean = weighted_mean([Metric(value=0.8, low=0.6, high=0.9)] * 4, [50] * 4)
    assert (mean.value, mean.low, mean.high) == pytest.approx((0.8, 0.7, 0.85))


def test_a_set_without_a_value_is_left_out_and_one_without_an_interval_varies_as_the_others():
    whole, bare, undefined = Metric(value=0.8, low=0.6, high=0.9), Metric(value=0.8), Metric(value=None)
    assert weighted_mean([whole, whole, whole, bare, undefined], [50] * 5) == weighted_mean([whole] * 4, [50] * 4)
    assert weighted_mean([whole, bare], [10, 50]) == bare
    assert weighted_mean([undefined], [50]).value is None


def test_the_interval_holds_its_level_for_unequal_sets_with_different_true_values():
    generator = np.random.default_rng(0)
    sizes = [40, 60, 150, 400]
    truths = expit(np.array([0.5, 2, 1, 1.5]))
    covered = 0
    for _ in range(500):
        hits = generator.binomial(sizes, truths)
        each = zip(hits / sizes, *proportion_confint(hits, np.array(sizes), method="wilson"), strict=True)
        metrics = [Metric(value=value, low=low, high=high) for value, low, high in each]
        mean = weighted_mean(metrics, sizes)
        covered += mean.low <= np.average(truths, weights=sizes) <= mean.high
    assert 0.92 <= covered / 500 <= 0.98
