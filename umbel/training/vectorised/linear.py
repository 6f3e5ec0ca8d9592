"""Faster SGD on many sites' copies of a linear layer's weight, without ever building the weight's gradient.

That gradient is the product of two thin matrices: the layer's inputs, and the gradient at its outputs. The classes here
work from those two factors.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from umbel.common.config.schema import TrainConfig
from umbel.training.vectorised.findings import Unsuited
from umbel.training.vectorised.optimizer import BatchedOptimizer
from umbel.training.vectorised.rows import Rows, for_each_row

_LEAST_WEIGHTS = 1 << 13  # for a smaller weight, building the gradient is cheaper than avoiding it


class SharedWeight:
    """A linear layer's weight that has one value, `first`, in all the model copies that run together under vmap.

    Inputs and outputs have three dimensions: copy, row and feature. For a convolution a row is one image patch, with
    the channels last.
    """

    def __init__(self, first: Tensor) -> None:
        self.first = first

    def forward(self, rows: Rows, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.first)

    def shaped(self, product: Tensor) -> Tensor:
        """Reshape a weight gradient, computed as output gradients times inputs, to the shape of the weight."""
        return product.view(len(self.first), *self.first.shape[2:], -1).movedim(-1, 1)


class LinearWeight(SharedWeight, ABC):
    """Many sites' copies of a linear layer's weight, which all start at `first` and then train separately."""

    @abstractmethod
    def step(self, rows: Rows, inputs: Tensor, gradients: Tensor, rates: Sequence[float]) -> None:
        """Take an SGD step on the weight's copies in `rows`, given the layer's inputs and its outputs' gradients."""

    @abstractmethod
    def write_delta(self, row: int, out: Tensor) -> None:
        """Write into `out` the trained weight minus the starting weight, for the site at index `row`."""


def linear_weight(first: Tensor, config: TrainConfig, *, jobs: int, inputs: int) -> LinearWeight | None:
    """Return an object that runs SGD on many sites' copies of a linear weight, or None to use ordinary gradients.

    `first` is the starting weight, `jobs` the number of copies, and `inputs` the most input vectors that any copy will
    see in the round. The sizes decide which representation is cheapest.
    """
    if config.optimizer != "sgd" or config.clip_grad_norm or first.numel() < _LEAST_WEIGHTS:
        return None
    if inputs * sum(first.shape) < first.numel():
        return Factored(first, config, jobs=jobs, inputs=inputs)
    return None if config.momentum or config.weight_decay else Fused(first, jobs)


class Fused(LinearWeight):
    """Stores a linear layer's weight in full for each site, and does SGD with one in-place matrix multiply-add."""

    def __init__(self, first: Tensor, jobs: int) -> None:
        super().__init__(first)
        self._weights = first.repeat(jobs, 1, 1)

    def forward(self, rows: Rows, inputs: Tensor) -> Tensor:
        return torch.bmm(inputs, rows.take(self._weights).mT)

    def step(self, rows: Rows, inputs: Tensor, gradients: Tensor, rates: Sequence[float]) -> None:
        descents = gradients * for_each_row(rates, gradients)
        rows.put(self._weights, rows.take(self._weights).baddbmm_(descents.mT, inputs, alpha=-1))

    def write_delta(self, row: int, out: Tensor) -> None:
        torch.sub(self._weights[row], self.first, out=out)


class Factored(LinearWeight):
    """Stores each site's change to a linear layer's weight in low-rank form, which is cheaper for few inputs per round.

    The weight is a multiple of the starting weight, plus a multiple of the outer product of each past input and its
    output gradient. SGD with momentum and weight decay is linear, so the usual optimiser can step those multiples.
    """

    def __init__(self, first: Tensor, config: TrainConfig, *, jobs: int, inputs: int) -> None:
        super().__init__(first)
        self._gradients, self._inputs = (first.new_zeros(jobs, inputs, width) for width in first.shape)
        self._coefficients = first.new_zeros(jobs, 1 + inputs, dtype=torch.float64)
        self._coefficients[:, 0] = 1
        self._optimizer = BatchedOptimizer(self._coefficients, config)
        self._decays = bool(config.weight_decay)
        self._filled = [0] * jobs

    def forward(self, rows: Rows, inputs: Tensor) -> Tensor:
        outputs = nn.functional.linear(inputs, self.first)
        if not (filled := max(self._filled[row] for row in rows.numbers)):
            return outputs
        coefficients = rows.take(self._coefficients)[:, None, : 1 + filled].to(inputs.dtype)
        if self._decays:
            outputs = outputs * coefficients[:, :, :1]
        likeness = inputs @ rows.take(self._inputs[:, :filled]).mT
        return torch.baddbmm(outputs, likeness * coefficients[:, :, 1:], rows.take(self._gradients[:, :filled]))

    def step(self, rows: Rows, inputs: Tensor, gradients: Tensor, rates: Sequence[float]) -> None:
        count = inputs.shape[1]
        starts = [self._filled[row] for row in rows.numbers]
        if max(starts) + count > self._inputs.shape[1]:
            raise Unsuited("a linear layer gets more rows than it did in the probe")
        new = self._coefficients.new_zeros(len(rows), self._coefficients.shape[1])
        if min(starts) == max(starts):
            self._keep(rows.index, starts[0], inputs, gradients)
            new[:, 1 + starts[0] : 1 + starts[0] + count] = 1
        else:
            for place, (row, start) in enumerate(zip(rows.numbers, starts, strict=True)):
                self._keep(row, start, inputs[place], gradients[place])
                new[place, 1 + start : 1 + start + count] = 1
        for row in rows.numbers:
            self._filled[row] += count
        self._optimizer.step(rows, new, rates)

    def write_delta(self, row: int, out: Tensor) -> None:
        filled = self._filled[row]
        coefficients = self._coefficients[row, : 1 + filled]
        descents = self._gradients[row, :filled].T * coefficients[1:].to(out.dtype)
        if self._decays:
            torch.mul(self.first, coefficients[0] - 1, out=out).addmm_(descents, self._inputs[row, :filled])
        else:
            torch.mm(descents, self._inputs[row, :filled], out=out)

    def _keep(self, index: int | slice | Tensor, start: int, inputs: Tensor, gradients: Tensor) -> None:
        new = slice(start, start + inputs.shape[-2])
        self._inputs[index, new] = inputs
        self._gradients[index, new] = gradients
