import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import trim_mean

from umbel.strategies.aggregators import AGGREGATORS

cohorts = st.tuples(st.integers(1, 12), st.integers(1, 30)).map(
    lambda shape: np.random.default_rng(shape).normal(size=shape).astype(np.float32)
)


def aggregate(name, rows, weights=None, **options):
    accumulator = AGGREGATORS.builtin[name](**options).begin()
    for index, row in enumerate(rows):
        accumulator.add(torch.tensor(row), 1 if weights is None else weights[index])
    return accumulator.result().numpy()


@pytest.mark.parametrize("name", AGGREGATORS.builtin)
@given(cohorts)
def test_every_aggregator_ignores_order_and_stays_within_its_inputs(name, rows):
    result = aggregate(name, rows)
    np.testing.assert_allclose(aggregate(name, rows[::-1]), result, atol=1e-6)
    assert ((rows.min(0) - 1e-6 <= result) & (result <= rows.max(0) + 1e-6)).all()
    assert np.isfinite(aggregate(name, np.full_like(rows, 3e38))).all()


@given(cohorts)
def test_they_equal_numpy_and_scipy(rows):
    weights = list(range(1, len(rows) + 1))
    np.testing.assert_allclose(aggregate("mean", rows, weights), np.average(rows, 0, weights), atol=1e-6)
    np.testing.assert_allclose(aggregate("median", rows, weights), np.median(rows, 0), atol=1e-6)
    np.testing.assert_allclose(aggregate("trimmed-mean", rows, trim=0.25), trim_mean(rows, 0.25), atol=1e-6)


def test_the_median_is_the_same_when_updates_wait_on_disk(monkeypatch):
    monkeypatch.setattr("umbel.strategies.aggregators.robust._HELD_BYTES", 1000)
    monkeypatch.setattr("umbel.strategies.aggregators.robust._BLOCK", 300)
    rows = np.random.default_rng(0).normal(size=(10, 101)).astype(np.float32)
    np.testing.assert_allclose(aggregate("median", rows), np.median(rows, 0), atol=1e-6)
