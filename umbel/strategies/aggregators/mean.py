"""Federated averaging (McMahan et al. 2017)."""

from typing import ClassVar

import torch
from torch import Tensor

from umbel.common.model.updates import add_widened
from umbel.strategies.aggregators.base import Accumulator, Aggregator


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
        add_widened(self._total.view(-1), update.reshape(-1), weight)
        self.weight += weight

    def merge(self, total: Tensor, weight: float) -> None:
        """Add a float64 `total` of weighted updates, whose weights add up to `weight`. The caller gives `total` up."""
        self._total = self._total.add_(total) if self.weight else total
        self.weight += weight

    def result(self) -> Tensor:
        """Return the mean. Call this only once: the sum is divided in place, and the accumulator then lets go of it."""
        mean = self._total.div_(self.weight)
        self._total = torch.empty(0)
        return mean
