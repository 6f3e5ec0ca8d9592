"""The trees' bins and growth, against a plain loop and against XGBoost."""

import numpy as np
import pytest
import torch
import xgboost
from scipy.special import expit, softmax

from tests.support.errors import logged
from tests.support.trees import LOSSES, grow, margins, targets_from


def edges_of(column, bins=64):
    column = np.asarray(column, np.float32)
    return grow(column[:, None], np.zeros(len(column), int), sites=2, count=1, depth=1, bins=bins)[1][0]


def sizes_of_bins(column, edges):
    return np.bincount(np.searchsorted(edges, np.asarray(column, np.float32), side="right"))


@pytest.mark.parametrize(
    "reshape",
    [
        lambda normal: normal,
        lambda normal: np.exp(8 * normal),
        lambda normal: np.append(normal, [3e38, -1e30]),
        lambda normal: 2000 + normal,
        lambda normal: -1e-20 * np.abs(normal),
    ],
    ids=["normal", "skewed", "outliers", "offset", "tiny"],
)
@pytest.mark.parametrize("bins", [8, 64, 256])
def test_bins_are_about_even(reshape, bins):
    column = reshape(np.random.default_rng(0).normal(size=10_000))
    sizes = sizes_of_bins(column, edges_of(column, bins))
    assert 0.9 * bins <= len(sizes) <= bins
    assert 5 <= sizes.min() <= sizes.max() < 1.3 * len(column) / bins


@pytest.mark.parametrize(
    "counts",
    [{0: 9995, 1: 5}, {2018: 5, 2019: 6, 2020: 9000, 2021: 5}, dict.fromkeys(range(10**7, 10**7 + 64), 5), {3: 50}],
)
def test_each_of_a_few_values_has_its_own_bin(counts):
    column = np.repeat(list(counts), list(counts.values()))
    assert sizes_of_bins(column, edges_of(column)).tolist() == list(counts.values())


def test_a_commonest_value_leaves_the_other_bins_to_the_rest():
    column = np.append(np.zeros(9000), np.random.default_rng(0).lognormal(size=1000))
    sizes = sizes_of_bins(column, edges_of(column))
    assert sizes[0] == 9000
    assert len(sizes) > 50


def test_edges_are_short_and_set_no_single_patient_apart():
    assert edges_of([-0.0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 250]).tolist() == [0.5]
    assert edges_of([np.nan] * 20).tolist() == []


def table(kind, seed, *, whole_numbers=False):
    generator = np.random.default_rng(seed)
    inputs = generator.normal(size=(240, 4))
    if whole_numbers:
        inputs = (2 * inputs).round().clip(-3, 3)
    inputs[:, 3] = inputs[:, 3] > 0
    lacks = generator.random(240) < 0.25
    targets = targets_from(inputs[:, 0] * inputs[:, 3] + np.sin(inputs[:, 1]) + 2 * lacks - 0.5, kind, generator)
    inputs[lacks, 1] = inputs[generator.random(240) < 0.1, 0] = np.nan
    return inputs.astype(np.float32), targets


def plain_tree(inputs, edges, gradients, hessians, rows, depth):
    """Return each row's value in one tree, which tries every split on the pooled rows."""

    def score(chosen):
        return gradients[chosen].sum() ** 2 / (hessians[chosen].sum() + 10)

    best, best_gain = None, 1e-9
    for column, own_edges in zip(inputs.T, edges if depth else [], strict=False):
        for edge in [*own_edges, np.inf]:
            for left in (column < edge, (column < edge) | np.isnan(column)):
                sides = rows & left, rows & ~left
                gain = score(sides[0]) + score(sides[1]) - score(rows)
                if min(map(np.sum, sides)) >= 10 and gain > best_gain + 1e-9:
                    best, best_gain = sides, gain
    if best is None:
        return rows * -0.2 * gradients[rows].sum() / (hessians[rows].sum() + 10)
    return sum(plain_tree(inputs, edges, gradients, hessians, side, depth - 1) for side in best)


@pytest.mark.parametrize("kind", LOSSES)
def test_trees_equal_a_plain_loop_over_the_pooled_rows(kind):
    inputs, targets = table(kind, 1)
    model, edges = grow(inputs, targets, kind, sites=3, count=4, bins=12)
    wanted = np.eye(3)[targets] if kind == "three" else targets[:, None]
    mean = wanted.mean(0)
    start = mean if kind == "number" else np.log(mean / (1 - mean) if kind == "two" else mean)
    expected = np.zeros(wanted.shape) + start
    for _ in range(4):
        fitted = {"two": expit(expected), "three": softmax(expected, 1), "number": expected}[kind]
        hessians = np.ones_like(fitted) if kind == "number" else fitted * (1 - fitted) * (2 if kind == "three" else 1)
        pairs = zip((fitted - wanted).T, hessians.T, strict=True)
        expected = expected + np.column_stack(
            [plain_tree(inputs, edges, *pair, np.ones(240, bool), 3) for pair in pairs]
        )
    np.testing.assert_allclose(margins(model, inputs), expected, atol=1e-6)


@pytest.mark.parametrize("kind", LOSSES)
def test_trees_equal_those_that_xgboost_trains_where_each_value_has_a_bin(kind):
    inputs, targets = table(kind, 2, whole_numbers=True)
    model, _ = grow(inputs, targets, kind, sites=4, count=8, depth=4, min_leaf_rows=1)
    objectives = {"two": "binary:logistic", "three": "multi:softprob", "number": "reg:squarederror"}
    keys = {"objective": objectives[kind], "max_depth": 4, "eta": 0.2, "lambda": 10, "min_child_weight": 0}
    if kind == "three":
        keys["num_class"] = 3
    rows = xgboost.DMatrix(inputs, targets, base_margin=np.tile(model.base.numpy(), (240, 1)))
    expected = xgboost.train(keys, rows, 8).predict(rows, output_margin=True)
    np.testing.assert_allclose(margins(model, inputs), expected.reshape(240, -1), atol=1e-5)


@pytest.mark.parametrize("kind", LOSSES)
def test_the_bits_depend_neither_on_the_sites_nor_on_restarts_though_splits_tie(kind):
    inputs, targets = table(kind, 3)
    inputs = np.column_stack([inputs, -inputs, inputs])
    pooled, _ = grow(inputs, targets, kind, count=3)
    dealt, _ = grow(inputs, targets, kind, count=3, sites=7, restarts=True)
    assert all(map(torch.equal, pooled.state_dict().values(), dealt.state_dict().values()))


def test_without_a_penalty_a_separated_outcome_stays_finite():
    inputs = np.arange(40, dtype=np.float32)[:, None]
    model, _ = grow(inputs, np.arange(40) // 20, count=60, rate=1, penalty=0, bins=4)
    np.testing.assert_allclose(expit(margins(model, inputs))[:, 0], np.arange(40) // 20, atol=1e-6)


def test_a_missing_value_that_training_never_saw_follows_the_majority():
    inputs = np.repeat([0, 1], [20, 80]).astype(np.float32)[:, None]
    model, _ = grow(inputs, inputs[:, 0].astype(int), count=1)
    low, high, missing = margins(model, np.array([[0], [1], [np.nan]], np.float32))[:, 0]
    assert low < high == missing


def test_too_few_rows_give_the_base_rate_and_a_warning(caplog):
    inputs = np.arange(12, dtype=np.float32)[:, None]
    model, _ = grow(inputs, np.arange(12) // 9, count=2)
    np.testing.assert_allclose(expit(margins(model, inputs)), 0.25, atol=1e-6)
    assert logged(caplog, "no-splits")
