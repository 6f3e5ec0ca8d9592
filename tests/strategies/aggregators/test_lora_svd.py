import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import umbel
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, FEDBUFF, PROVIDER_DP, simulate
from tests.support.sites import Line
from umbel.strategies.aggregators.base import AggregationRound, Parameters
from umbel.strategies.aggregators.lora_svd import LoraSvd, best_pair

SVD = {"lora.rank": 2, "strategy.aggregate": "lora-svd"}


def truncated(matrix, rank):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left[:, :rank] * values[:rank] @ right[:rank]


@settings(max_examples=150)
@given(
    sizes=st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(1, 6), st.integers(1, 4)),
    kind=st.sampled_from(["random", "equal sites", "one direction", "zero b", "all zero"]),
)
def test_it_equals_the_dense_svds_best_rank_r(sizes, kind):
    (height, width, rank, sites), generator = sizes, torch.Generator().manual_seed(sum(sizes))
    bs, as_ = (
        torch.randn(sites + 1, *shape, generator=generator).double() for shape in [(height, rank), (rank, width)]
    )
    if kind == "equal sites":
        bs[:], as_[:] = bs[0].clone(), as_[0].clone()
    bs[:, :, 1:] *= kind != "one direction"
    bs *= "zero" not in kind
    as_ *= kind != "all zero"
    (old, *pairs), weights = zip(bs, as_, strict=True), torch.rand(sites, generator=generator).tolist()
    (b, a), _ = best_pair(pairs, weights, old)
    dense = sum(weight * b @ a for weight, (b, a) in zip(weights, pairs, strict=True))
    assert (b.shape, a.shape) == (old[0].shape, old[1].shape)
    torch.testing.assert_close(b @ a, truncated(dense, rank), atol=1e-6, rtol=0)
    if width >= rank:
        assert torch.linalg.matrix_rank(a) == rank  # every direction can still learn


def test_a_small_change_of_the_product_is_a_small_change_of_the_factors():
    generator = torch.Generator().manual_seed(0)
    pair = [torch.randn(shape, generator=generator).double() for shape in [(30, 4), (4, 40)]]
    old, _ = best_pair([pair], [1.0], (0 * pair[0], pair[1]))
    turn = torch.linalg.qr(torch.randn(4, 4, generator=generator).double()).Q
    old = old[0] @ turn, turn.T @ old[1]
    pairs = [tuple(factor + 1e-4 * torch.randn(factor.shape, generator=generator) for factor in old) for _ in range(3)]
    torch.testing.assert_close(best_pair(pairs, [1 / 3] * 3, old)[0], old, atol=2e-3, rtol=0)


def test_on_a_model_it_refactors_each_adapter_averages_the_rest_and_reports_the_loss():
    context = Line(SVD | {"lora.targets": ["0"], "lora.train": ["2"], "lora.adapters": 2}).context
    layout, start = context.layout, context.initial.vector
    updates = torch.randn(2, layout.size, generator=torch.Generator().manual_seed(0))
    accumulator = LoraSvd().begin_round(AggregationRound(1, parameters=Parameters(layout, start, context.adapters)))
    accumulator.add(updates[0], 1)
    accumulator.add(updates[1], 3)
    (a, b, *rest), first, second = (layout.split(start + update.float()) for update in (accumulator.result(), *updates))
    lost = whole = 0
    for rows in (slice(0, 2), slice(2, 4)):
        dense = (first[1][:, rows] @ first[0][rows] + 3 * second[1][:, rows] @ second[0][rows]) / 4
        torch.testing.assert_close(b[:, rows] @ a[rows], truncated(dense, 2), atol=1e-4, rtol=0)
        lost, whole = lost + (dense - truncated(dense, 2)).square().sum(), whole + dense.square().sum()
    torch.testing.assert_close(rest, [(one + 3 * two) / 4 for one, two in zip(first[2:], second[2:], strict=True)])
    assert accumulator.figures["truncation_error"] == pytest.approx(float((lost / whole).sqrt()), rel=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"uplink.codec": "topk", "uplink.fraction": 0.3, "downlink.codec": "qsgd"},
        {"strategy.momentum": 0.5, "train.keep_optimizer": True, "train.momentum": 0.5, "lora.dora": True},
        PROVIDER_DP
        | {"privacy.noise_multiplier": 0.05, "privacy.seeded": True, "uplink.codec": "qsgd", "train.epochs": 5},
    ],
    ids=["plain", "codecs", "momentum", "private"],
)
def test_it_learns(changes):
    last = simulate(SVD | changes | {"rounds": 8, "train.lr": 0.3, "evaluate.every": 0}).metrics[-1]
    assert last["test_accuracy"] > 0.8
    assert 0 <= last["truncation_error"] < 0.3


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        (FEDBUFF, "refactoring-with-stale-updates"),
        (CLIENT_DP, "client-privacy-needs-mean"),
        ({"lora.freeze_a": True}, "refactoring-needs-both-factors"),
        ({"lora.rank": None}, "refactoring-needs-both-factors"),
    ],
)
def test_what_is_unsound_is_refused(changes, code):
    with raises("unsound-combination", kind=umbel.UsageError) as caught:
        simulate(SVD | changes)
    assert code in [conflict.code for conflict in caught.value.conflicts]
