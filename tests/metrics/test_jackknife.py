import numpy as np
import pytest
from scipy import stats

from umbel.metrics.jackknife import jackknife_samples, p_value_of_lead


def p_value(metric, count, patients=None):
    """`metric` gives the lead on the examples at some indices."""
    indices = np.arange(count)
    samples = jackknife_samples(indices, indices if patients is None else patients)
    return p_value_of_lead(metric(indices), np.array([metric(sample) for sample in samples]))


def p_value_of_mean(gaps, patients=None):
    gaps = np.asarray(gaps, float)
    return p_value(lambda indices: gaps[indices].mean(), len(gaps), patients)


def test_evenly_spread_differences_get_the_p_value_of_the_paired_t_test():
    gaps = 0.4 + np.resize([1.0, -1.0], 16)
    assert p_value_of_mean(gaps) == pytest.approx(stats.ttest_1samp(gaps, 0, alternative="greater").pvalue)
    assert p_value_of_mean(-gaps) > 0.9


def test_a_lead_that_rests_on_a_few_examples_counts_for_less_than_in_the_t_test():
    gaps = [1] * 3 + [0] * 15
    assert p_value_of_mean(gaps) > stats.ttest_1samp(gaps, 0, alternative="greater").pvalue


@pytest.mark.parametrize("count", [2, 3, 8])
def test_winning_every_example_is_as_likely_as_in_the_sign_test(count):
    assert p_value_of_mean([1] * count) == stats.binomtest(count, count, alternative="greater").pvalue
    assert p_value_of_mean([0] * count) == 1


def test_repeating_a_patients_example_adds_no_evidence():
    gaps = np.random.default_rng(0).normal(0.3, 1, 12)
    repeated = np.repeat(gaps, 10)
    assert p_value_of_mean(repeated, np.repeat(np.arange(12), 10)) == pytest.approx(p_value_of_mean(gaps))
    assert p_value_of_mean(repeated, np.zeros(120, int)) == 1


def test_a_metric_that_is_undefined_without_one_patient_gives_no_evidence():
    assert p_value(lambda indices: 0.5 if 3 in indices else np.nan, 30) == 1


def test_the_samples_leave_out_each_patient_once_and_whole():
    indices, patients = np.arange(100, 400), np.arange(300) // 3
    samples = jackknife_samples(indices, patients)
    assert len(samples) == 20
    assert set(np.unique(np.concatenate(samples), return_counts=True)[1]) == {19}
    assert all(set(np.unique(patients[sample - 100], return_counts=True)[1]) == {3} for sample in samples)


@pytest.mark.parametrize(("count", "positives"), [(18, 9), (60, 4), (100, 30)])
def test_two_equally_good_models_seldom_differ_in_accuracy_or_auroc(count, positives):
    generator = np.random.default_rng(count)
    labels = np.arange(count) < positives
    found = []
    for _ in range(150):
        scores = generator.normal(size=count) + generator.normal(size=(2, count)) + 2 * labels - 1
        first, second = (each[labels, None] > each[~labels] for each in scores)
        pairs = first.astype(float) - second

        def auroc(indices, pairs=pairs):
            return pairs[indices[indices < positives]][:, indices[indices >= positives] - positives].mean()

        right = ((scores > 0) == labels).astype(float)
        found.append([p_value(auroc, count), p_value_of_mean(right[0] - right[1])])
    assert (np.mean(np.array(found) <= 0.05, axis=0) < 0.09).all()
