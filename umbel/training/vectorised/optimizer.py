"""SGD and AdamW for many sites' stacked weights, where each site has its own learning rate and count of steps."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from umbel.common.config.schema import TrainConfig
from umbel.training.vectorised.rows import Rows, for_each_row

_ADAMW = {"beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}


class BatchedOptimizer:
    """Runs SGD or AdamW on many sites' stacked copies of one parameter, as if each copy had its own optimiser."""

    def __init__(self, stacked: Tensor, config: TrainConfig, *, decays: bool = True) -> None:
        self._stacked = stacked
        self._adam = config.optimizer == "adamw"
        self._momentum = config.momentum if config.momentum is not None else 0.9 if self._adam else 0.0
        self._decay = config.weight_decay if decays else 0.0
        self._moments = [torch.zeros_like(stacked) for _ in range(2 if self._adam else int(self._momentum > 0))]
        self._steps = [0] * len(stacked)

    def step(self, rows: Rows, gradient: Tensor, rates: Sequence[float]) -> None:
        """Take an optimiser step on the copies that `rows` selects, given a gradient and a learning rate for each."""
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
        tensors = weights, gradient.contiguous(), mean, square
        start = 0
        for (rate, step), alike in itertools.groupby(
            zip(rates, map(self._steps.__getitem__, rows.numbers), strict=True)
        ):
            end = start + len(list(alike))
            own, gradients, means, squares = ([each[start:end]] for each in tensors)
            taken = [torch.full((), step - 1, dtype=torch.float32, device=weights.device)]
            settings: dict[str, Any] = {"beta1": self._momentum, "weight_decay": self._decay, **_ADAMW}
            adamw(own, gradients, means, squares, [], taken, lr=rate, **settings)
            start = end


def _descend(weights: Tensor, direction: Tensor, rates: Sequence[float]) -> None:
    rate = for_each_row(rates, weights)
    if isinstance(rate, Tensor):
        weights.addcmul_(direction, rate, value=-1)
    else:
        weights.add_(direction, alpha=-rate)
