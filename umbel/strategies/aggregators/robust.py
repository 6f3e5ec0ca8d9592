"""The coordinate-wise median and trimmed mean (Yin et al. 2018).

Both ignore weights, because a faulty site could claim any.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.strategies.aggregators.base import Accumulator, Aggregator

_BLOCK = 1 << 22  # entries sorted at once


class Median(Aggregator):
    """The middle value of each coordinate, or the mean of the middle two."""

    name: ClassVar[str] = "median"

    def begin(self) -> Accumulator:
        return _Trimmed(lambda count: (count - 1) // 2)


class TrimmedMean(Aggregator):
    """The mean of each coordinate without its extremes."""

    name: ClassVar[str] = "trimmed-mean"

    trim: float = Field(0.1, ge=0, lt=0.5, description="Share of the updates dropped at each end, rounded down.")

    def begin(self) -> Accumulator:
        return _Trimmed(lambda count: min(int(self.trim * count + 1e-9), (count - 1) // 2))


class _Trimmed:
    def __init__(self, dropped: Callable[[int], int]) -> None:
        self._dropped = dropped
        self._updates: list[Tensor] = []

    def add(self, update: Tensor, weight: float) -> None:
        self._updates.append(update)

    def result(self) -> Tensor:
        count = len(self._updates)
        dropped = self._dropped(count)
        blocks = zip(*(update.split(max(1, _BLOCK // count)) for update in self._updates), strict=True)
        ordered = (torch.stack(block, dim=1).sort(dim=1).values for block in blocks)
        return torch.cat([block[:, dropped : count - dropped].double().mean(dim=1) for block in ordered])
