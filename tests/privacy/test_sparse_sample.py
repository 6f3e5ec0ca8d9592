"""The Poisson sample of a population that is too large to draw a number for each site."""

from collections import Counter
from fractions import Fraction

import pytest
from scipy.stats import chisquare, kstest

from tests.support.runs import CLIENT_DP, SEEDED
from tests.support.users import ON_DEMAND, users
from umbel.experiment import load_experiment
from umbel.privacy.randomness import SecureGenerator, privacy_key
from umbel.privacy.units import privacy_of


@pytest.mark.parametrize("rate", [Fraction(2, 7), Fraction(3, 4), Fraction(1, 5)])
def test_each_subset_has_the_chance_that_independent_draws_give_it(rate):
    generator = SecureGenerator(bytes(32), "sample")
    draws = 2000
    seen = Counter(sum(1 << index for index in generator.sparse_poisson_sample(4, rate)) for _ in range(draws))
    expected = [draws * float(rate ** each.bit_count() * (1 - rate) ** (4 - each.bit_count())) for each in range(16)]
    assert chisquare([seen[each] for each in range(16)], expected).pvalue > 0.001


def test_the_gaps_in_a_billion_sites_are_geometric_and_a_rate_of_one_takes_all():
    generator = SecureGenerator(bytes(32), "sample")
    picked = generator.sparse_poisson_sample(10**9, Fraction(1999, 10**9))
    gaps = [after - before for before, after in zip([-1, *picked], picked, strict=False)]
    assert kstest(gaps, "geom", args=(1999e-9,)).pvalue > 0.001
    assert generator.sparse_poisson_sample(5, Fraction(1)) == [0, 1, 2, 3, 4]


def test_the_sample_of_sites_on_demand_is_secret_and_that_of_other_runs_is_as_it_was():
    privacy = privacy_of(load_experiment(users(ON_DEMAND | CLIENT_DP | {"clients.per_round": 50})).config)
    assert not set(privacy.sample(10**6, 50, 1)) >= set(privacy.sample(10**6, 50, 1))
    pooled = {"clients.partition": "iid", "clients.count": 40, "clients.per_round": 10}
    config = load_experiment(users(CLIENT_DP | SEEDED | pooled)).config
    draws = SecureGenerator(privacy_key(config, 1), "sample").uniform(40)
    assert privacy_of(config).sample(40, 10, 1) == [place for place in range(40) if draws[place] < 0.25]
