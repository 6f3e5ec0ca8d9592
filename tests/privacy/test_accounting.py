import math

import dp_accounting
import pytest
from scipy.stats import norm

import umbel
from tests.support.errors import raises
from umbel.privacy.accounting import Release, calibrate, epsilon, filter_epsilon, known_sample_epsilon

PUBLISHED = [
    (1.145, 0.025, 1.006, 0.527),
    (0.637, 0.025, 3.996, 3.078),
    (0.468, 0.025, 8.004, 6.408),
    (1.145, 0.125, 2.569, 2.112),
]


@pytest.mark.parametrize(("noise", "rate", "rdp", "pld"), PUBLISHED)
def test_the_reference_values_are_matched_within_one_percent(noise, rate, rdp, pld):
    ask = {"noise_multiplier": noise, "sample_rate": rate, "rounds": 5, "delta": 1e-5}
    assert umbel.privacy(**ask)["epsilon"] == pytest.approx(pld, rel=0.01)
    assert umbel.privacy(**ask, accountant="rdp")["epsilon"] == pytest.approx(rdp, rel=0.01)


def test_without_sampling_it_is_the_exact_gaussian_curve():
    spent, mu = epsilon({Release(3.0, 1.0): 4}, delta=1e-5), 2 / 3
    delta = norm.cdf(mu / 2 - spent / mu) - math.exp(spent) * norm.cdf(-mu / 2 - spent / mu)  # Balle and Wang 2018
    assert 0.97e-5 < delta <= 1e-5


@pytest.mark.parametrize(
    ("rounds", "steps", "least"), [(100_999, 1, 0.97e-5), (2, 150_001, 0.97e-5), (10**7, 1, 0.97e-5), (1000, 10**6, 0)]
)
def test_millions_of_releases_are_accounted_for_by_the_exact_gaussian_curve(rounds, steps, least):
    mu = 2 / 3
    spent = epsilon({Release(math.sqrt(rounds * steps) / mu, 1.0, steps=steps): rounds}, delta=1e-5)
    delta = norm.cdf(mu / 2 - spent / mu) - math.exp(spent) * norm.cdf(-mu / 2 - spent / mu)
    assert least < delta <= 1e-5


def test_a_long_run_is_as_tight_as_the_librarys_fine_grid():
    event = dp_accounting.PoissonSampledDpEvent(0.004, dp_accounting.GaussianDpEvent(1.1))
    fine = dp_accounting.pld.PLDAccountant().compose(event, 5000).get_epsilon(1e-6)
    assert epsilon({Release(1.1, 0.004): 5000}, delta=1e-6) == pytest.approx(fine, rel=0.005)


@pytest.mark.parametrize("accountant", ["pld", "rdp"])
@pytest.mark.parametrize("target", [0.3, 8.0])
def test_calibration_gives_the_least_noise_within_the_budget(accountant, target):
    ask = {"sample_rate": 0.05, "rounds": 40, "delta": 1e-5, "accountant": accountant}
    found = umbel.privacy(epsilon=target, **ask)
    assert (
        found["epsilon"] <= target < umbel.privacy(noise_multiplier=found["noise_multiplier"] * 0.995, **ask)["epsilon"]
    )


def test_a_tiny_sampling_rate_is_calibrated_too():
    assert 0.9 < umbel.privacy(epsilon=1, sample_rate=1e-6, rounds=100, delta=1e-5)["epsilon"] <= 1


def test_the_filter_adds_up_unlike_runs_and_is_never_below_the_fixed_bound():
    first, second = {Release(1.0, 0.1): 10}, {Release(2.0, 0.5): 3}
    both = filter_epsilon(first | second, delta=1e-5)
    assert both > max(filter_epsilon(first, delta=1e-5), filter_epsilon(second, delta=1e-5))
    assert both >= epsilon(first | second, delta=1e-5, accountant="rdp") >= epsilon(first | second, delta=1e-5)


@pytest.mark.parametrize("wrong", [{}, {"epsilon": 1, "noise_multiplier": 1}, {"epsilon": -1}, {"noise_multiplier": 0}])
def test_the_calculator_names_bad_input(wrong):
    with raises("bad-arguments", "--"):
        umbel.privacy(sample_rate=0.1, rounds=1, delta=1e-5, **wrong)


def test_the_epsilon_for_a_known_sample_is_that_of_the_plain_gaussian_at_rate_one_and_far_larger_below():
    plain = Release(2.0, 1.0)
    assert known_sample_epsilon(plain, 9, delta=1e-5) == pytest.approx(epsilon({plain: 9}, delta=1e-5), rel=1e-3)
    noise = calibrate(lambda noise: {Release(noise, 0.1): 100}, target=4, delta=1e-5)
    assert known_sample_epsilon(Release(noise, 0.1), 100, delta=1e-5) == pytest.approx(14.6, abs=0.05)
    assert known_sample_epsilon(plain, 0, delta=1e-5) == 0


def test_releases_of_many_steps_cost_what_their_single_steps_do():
    rounds = {Release(1.5, 0.02, steps=24): 17, Release(2.0, 0.05, steps=36): 3}
    steps = {Release(1.5, 0.02): 24 * 17, Release(2.0, 0.05): 36 * 3}
    assert epsilon(rounds, delta=1e-5) == pytest.approx(epsilon(steps, delta=1e-5), rel=1e-6)
