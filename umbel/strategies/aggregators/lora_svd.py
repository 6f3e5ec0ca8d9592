"""Aggregating LoRA adapters by a truncated SVD of the mean of their products (FLAP-SAM, Asokan et al. 2024)."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from umbel.common.model.layout import Factors
from umbel.strategies.aggregators.base import Accumulator, AggregationRound, Aggregator, Parameters
from umbel.strategies.aggregators.mean import RunningMean

_NULL = 1e-7  # a singular value this far under the largest is float32's rounding
_LEAST_LEAD = 0.01  # the least margin of A's squared norm over B's, as a share of A's

Pair = tuple[Tensor, Tensor]  # B and A, as matrices


class LoraSvd(Aggregator):
    """Averages each LoRA adapter's products B A across sites, and factors that mean again at the adapter's rank.

    Averaging B and A separately would not give the mean of the products. Other parameters get the weighted mean.

    Where sites have ranks of their own (FlexLoRA, Bai et al. 2024), the components come out largest first, so that the
    first few are the best adapter that a small site can hold.
    """

    name: ClassVar[str] = "lora-svd"
    refactors: ClassVar[bool] = True

    def begin_round(self, current: AggregationRound) -> Accumulator:
        return RunningMean() if current.parameters is None else _Products(current, current.parameters)


class _Products:
    """The accumulator of `LoraSvd`. It keeps every site's update until `result` factors each adapter's mean product."""

    def __init__(self, current: AggregationRound, parameters: Parameters) -> None:
        self._current = current
        self._parameters = parameters
        self._mean = RunningMean()
        self._sites: list[tuple[Tensor, float]] = []
        self.figures: dict[str, float] = {}

    def add(self, update: Tensor, weight: float) -> None:
        self._mean.add(update, weight)
        self._sites.append((update, weight))

    def result(self) -> Tensor:
        layout, reference, adapters = self._parameters
        result = self._mean.result()
        lost = 0.0
        whole = 0.0
        before = layout.split(reference)
        after = layout.split(result)
        updates = [layout.split(update) for update, _ in self._sites]
        weights = [weight / self._mean.weight for _, weight in self._sites]
        for adapter in adapters:
            old_b, old_a = (factor.double() for factor in _pair(before, adapter))
            pairs = [(old_b + b, old_a + a) for b, a in (_pair(update, adapter) for update in updates)]
            if ranks := self._current.ranks:
                pairs = weighted_by_band(pairs, weights, [ranks[site] for site in self._current.sites], (old_b, old_a))
                new, values = best_pair(pairs, [1.0] * len(pairs), (old_b, old_a), in_order=True)
            else:
                new, values = best_pair(pairs, weights, (old_b, old_a))
            for target, factor, old in zip(_pair(after, adapter), new, (old_b, old_a), strict=True):
                target.copy_(factor - old)
            lost += float(values[len(old_a) :].square().sum())
            whole += float(values.square().sum())
        self.figures["truncation_error"] = float(f"{math.sqrt(lost / whole):.4g}") if whole else 0.0
        return result


def weighted_by_band(pairs: Sequence[Pair], weights: Sequence[float], ranks: Sequence[int], old: Pair) -> list[Pair]:
    """Return pairs whose products add up to the mean of each component over the sites whose rank includes it.

    A mean over all the sites would shrink the upper components in every round. Those that none holds are `old`'s.
    """
    old_b, old_a = old
    shares = old_a.new_zeros(len(ranks), len(old_a))
    for share, weight, rank in zip(shares, weights, ranks, strict=True):
        share[:rank] = weight
    shares /= shares.sum(0)
    own = [(b[:, :rank] * share[:rank], a[:rank]) for (b, a), share, rank in zip(pairs, shares, ranks, strict=True)]
    return [*own, (old_b[:, max(ranks) :], old_a[max(ranks) :])]


def best_pair(
    pairs: Sequence[Pair], weights: Sequence[float], old: Pair, *, in_order: bool = False
) -> tuple[Pair, Tensor]:
    """Return the LoRA factors (B, A) whose product best approximates the weighted sum of the products of `pairs`.

    The factors have the rank of `old`, the round's starting factors. The sum's singular values are returned too.

    Each singular value is split between the factors so that the squared norm of A's row exceeds that of B's column by
    the same margin as in `old`. Gradient descent conserves that margin, so the first round makes no jump, neither
    factor's gradient blows up, and a direction with no weight stays trainable. The factors are then rotated to align
    with `old`, since optimisers' states and error-feedback residuals would otherwise point the wrong way. With
    `in_order` they aren't rotated, and the components stay in the order of their singular values.
    """
    old_b, old_a = old
    rank = len(old_a)
    wide_b = torch.cat([b * weight for (b, _), weight in zip(pairs, weights, strict=True)], dim=1)
    tall_a = torch.cat([a for _, a in pairs])
    reflectors, scales = torch.geqrf(tall_a.T)
    upper_a = reflectors[: len(scales)].triu()
    # Only the core's right singular vectors are needed, and for those B's Gram matrix does as well as its QR.
    _, squares, right = torch.linalg.svd(upper_a @ (wide_b.T @ wide_b) @ upper_a.T)
    values = squares.sqrt()
    right = right[: int((values[:rank] > _NULL * values[0]).sum())]
    rows = torch.ormqr(reflectors, scales, _padded(right.T, len(reflectors))).T
    b = _padded((wide_b @ (tall_a @ rows.T)).T, rank).T
    if len(rows) < rank:  # the spare rows stay as near to the old ones as they can
        spare = torch.linalg.svd(old_a - old_a @ rows.T @ rows, full_matrices=False).Vh
        rows = _padded(torch.cat([rows, spare])[:rank], rank)
    squares_a, squares_b = (float(factor.square().sum()) / rank for factor in (old_a, old_b))
    lead = max(squares_a - squares_b, _LEAST_LEAD * squares_a) or 1.0
    lengths = (lead / 2 + (lead**2 / 4 + b.square().sum(0)).sqrt()).sqrt()
    b = b / lengths
    a = rows * lengths[:, None]
    if in_order:
        return (b, a), values
    left, _, right = torch.linalg.svd(old_a @ a.T + old_b.T @ b)
    rotation = left @ right
    return (b @ rotation.T, rotation @ a), values


def _pair(tensors: Sequence[Tensor], adapter: Factors) -> Pair:
    return tensors[adapter.b].flatten(1)[:, adapter.rows], tensors[adapter.a].flatten(1)[adapter.rows]


def _padded(matrix: Tensor, height: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, 0, 0, height - len(matrix)))
