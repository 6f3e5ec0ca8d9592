import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import trim_mean
from torch import nn

from umbel.common.model.layout import Factors, Layout
from umbel.strategies.aggregators import AGGREGATORS, AggregationRound
from umbel.strategies.aggregators.base import Parameters

START = torch.randn(22, generator=torch.Generator().manual_seed(0))
cohorts = st.tuples(st.integers(1, 12), st.integers(1, 30)).map(
    lambda shape: np.random.default_rng(shape).normal(size=shape).astype(np.float32)
)


def aggregate(name, rows, weights=None, **options):
    current = AggregationRound(
        1, parameters=Parameters(Layout(nn.Linear(len(rows[0]), 1, False)), torch.zeros(len(rows[0])), [])
    )
    accumulator = AGGREGATORS.builtin[name](**options).begin_round(current)
    for index, row in enumerate(rows):
        current.sites.append(str(row))
        accumulator.add(torch.tensor(row), 1 if weights is None else weights[index])
    return accumulator.result().numpy()


def adapted_layer(name, updates):
    """Aggregate updates of a model that is A, B and a bias, and return the new product B A and the new bias."""
    layout = Layout(nn.ParameterList([torch.zeros(2, 5), torch.zeros(4, 2), torch.zeros(4)]))
    current = AggregationRound(1, parameters=Parameters(layout, START, [Factors(0, 1, slice(0, 2))]))
    accumulator = AGGREGATORS.builtin[name]().begin_round(current)
    for update in updates:
        current.sites.append(str(update))
        accumulator.add(update, 1)
    a, b, bias = layout.split(START + accumulator.result().float())
    return b @ a, bias


@pytest.mark.parametrize("name", AGGREGATORS.builtin)
@given(cohorts)
def test_every_aggregator_ignores_order_and_stays_within_its_inputs(name, rows):
    assume(len(rows) >= AGGREGATORS.builtin[name]().fewest_updates)
    result = aggregate(name, rows)
    np.testing.assert_allclose(aggregate(name, rows[::-1]), result, atol=1e-6)
    bounds = np.vstack([rows, 0 * rows[0]]) if name == "centered-clipping" else rows  # it starts from zero
    assert ((bounds.min(0) - 1e-6 <= result) & (result <= bounds.max(0) + 1e-6)).all()
    assert np.isfinite(aggregate(name, np.full_like(rows, 3e38))).all()


@pytest.mark.parametrize("name", AGGREGATORS.builtin)
@given(st.integers(3, 9))
def test_with_adapters_every_aggregator_ignores_order_and_returns_what_all_sites_agree_on(name, count):
    updates = 0.1 * torch.randn(count, len(START), generator=torch.Generator().manual_seed(count))
    torch.testing.assert_close(adapted_layer(name, updates.flip(0)), adapted_layer(name, updates), atol=1e-5, rtol=0)
    a, b, bias = (START + updates[0]).split([10, 8, 4])
    agreed = adapted_layer(name, [updates[0]] * count)
    torch.testing.assert_close(agreed, (b.view(4, 2) @ a.view(2, 5), bias), atol=1e-5, rtol=0)


@given(cohorts)
def test_they_equal_numpy_and_scipy(rows):
    weights = list(range(1, len(rows) + 1))
    np.testing.assert_allclose(aggregate("mean", rows, weights), np.average(rows, 0, weights), atol=1e-6)
    np.testing.assert_allclose(aggregate("median", rows, weights), np.median(rows, 0), atol=1e-6)
    np.testing.assert_allclose(aggregate("trimmed-mean", rows, trim=0.25), trim_mean(rows, 0.25), atol=1e-6)


def test_the_median_is_the_same_when_updates_wait_on_disk(monkeypatch):
    monkeypatch.setattr("umbel.strategies.aggregators.cohort._HELD_BYTES", 1000)
    monkeypatch.setattr("umbel.strategies.aggregators.cohort._BLOCK", 300)
    rows = np.random.default_rng(0).normal(size=(10, 101)).astype(np.float32)
    np.testing.assert_allclose(aggregate("median", rows), np.median(rows, 0), atol=1e-6)
