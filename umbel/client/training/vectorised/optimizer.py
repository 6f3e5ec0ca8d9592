"""SGD and AdamW for a stack, in which each job has a rate and a number of steps of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from umbel.client.training.vectorised.rows import Rows, for_each_row
from umbel.common.config.schema import TrainConfig

_BETA2 = 0.999
_EPSILON = 1e-8


class StackedOptimizer:
    """Steps one stacked tensor as `umbel.common.model.optimizer.Optimizer` would step each of its rows."""

    def __init__(self, stacked: Tensor, config: TrainConfig) -> None:
        self._stacked = stacked
        self._adam = config.optimizer == "adamw"
        self._momentum = config.momentum if config.momentum is not None else 0.9 if self._adam else 0.0
        self._decay = config.weight_decay
        self._moments = [torch.zeros_like(stacked) for _ in range(2 if self._adam else int(self._momentum > 0))]
        self._steps = [0] * len(stacked)

    def step(self, rows: Rows, gradient: Tensor, rates: Sequence[float]) -> None:
        weights = rows.take(self._stacked)
        moments = [rows.take(each) for each in self._moments]
        if self._adam:
            self._adamw(rows, weights, gradient, rates, *moments)
        else:
            if self._decay:
                gradient = gradient.add(weights, alpha=self._decay)
            for velocity in moments:
                gradient = torch.add(gradient, velocity, alpha=self._momentum, out=velocity)
            _descend(weights, gradient, rates)
        for stacked, taken in zip([self._stacked, *self._moments], [weights, *moments], strict=True):
            rows.put(stacked, taken)

    def _adamw(
        self, rows: Rows, weights: Tensor, gradient: Tensor, rates: Sequence[float], mean: Tensor, square: Tensor
    ) -> None:
        for row in rows.numbers:
            self._steps[row] += 1
        steps = [self._steps[row] for row in rows.numbers]
        if self._decay:
            weights.mul_(for_each_row([1 - rate * self._decay for rate in rates], weights))
        mean.lerp_(gradient, 1 - self._momentum)
        square.mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
        divisor = square.sqrt().div_(for_each_row([(1 - _BETA2**step) ** 0.5 for step in steps], weights))
        corrected = [rate / (1 - self._momentum**step) for rate, step in zip(rates, steps, strict=True)]
        _descend(weights, torch.div(mean, divisor.add_(_EPSILON), out=divisor), corrected)


def _descend(weights: Tensor, direction: Tensor, rates: Sequence[float]) -> None:
    rate = for_each_row(rates, weights)
    if isinstance(rate, Tensor):
        weights.addcmul_(direction, rate, value=-1)
    else:
        weights.add_(direction, alpha=-rate)
