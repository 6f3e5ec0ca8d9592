"""Federated averaging (McMahan et al. 2017)."""

from typing import ClassVar

import torch
from torch import Tensor

from umbel.strategies.aggregators.base import Accumulator, Aggregator

_BLOCK = 1 << 16  # entries widened at once, in memory that stays in the cache


class Mean(Aggregator):
    """The weighted mean, streamed: memory doesn't grow with the cohort."""

    name: ClassVar[str] = "mean"
    linear: ClassVar[bool] = True

    def begin(self) -> Accumulator:
        return RunningMean()


class RunningMean:
    """A weighted sum in float64, since finite updates can overflow float32."""

    def __init__(self) -> None:
        self._total = torch.empty(0)
        self.weight = 0.0

    def add(self, update: Tensor, weight: float) -> None:
        if not self.weight:
            self._total = update.new_zeros(update.shape, dtype=torch.float64)
            self._widened = self._total.new_empty(min(_BLOCK, update.numel()))
        total = self._total.view(-1)
        flat = update.reshape(-1)
        for start in range(0, len(flat), _BLOCK):
            part = flat[start : start + _BLOCK]
            total[start : start + _BLOCK].add_(self._widened[: len(part)].copy_(part), alpha=weight)
        self.weight += weight

    def result(self) -> Tensor:
        """Return the mean. Call it once: the sum becomes the mean in place, and is then the caller's to free."""
        mean = self._total.div_(self.weight)
        self._total = torch.empty(0)
        return mean
