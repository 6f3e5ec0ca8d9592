"""Federated averaging (McMahan et al. 2017)."""

from typing import ClassVar

import torch
from torch import Tensor

from umbel.strategies.aggregators.base import Accumulator, Aggregator

_BLOCK = 1 << 16  # entries that are converted to float64 at once, in a buffer that fits the processor's cache


class Mean(Aggregator):
    """The weighted mean of the updates. It keeps a running sum, so memory doesn't grow with the number of sites."""

    name: ClassVar[str] = "mean"
    linear: ClassVar[bool] = True

    def begin(self) -> Accumulator:
        return RunningMean()


class RunningMean:
    """An accumulator for the weighted mean. It sums in float64, since a sum of finite updates can overflow float32."""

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
        """Return the mean. Call this only once: the sum is divided in place, and the accumulator then lets go of it."""
        mean = self._total.div_(self.weight)
        self._total = torch.empty(0)
        return mean
