"""Faster SGD on many sites' copies of a linear layer's weight, without ever building the weight's gradient.

That gradient is the product of two thin matrices: the layer's inputs, and the gradient at its outputs. The classes here
work from those two factors.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from umbel.common.config.schema import TrainConfig
from umbel.common.model.updates import Entries, Products
from umbel.training.vectorised.affine import AffineStep
from umbel.training.vectorised.findings import Unsuited
from umbel.training.vectorised.optimizer import BatchedOptimizer
from umbel.training.vectorised.rows import Rows, for_each_row

_LEAST_WEIGHTS = 1 << 10  # for a smaller weight, building the gradient is cheaper than avoiding it
_FIRST, _OFFSET, _PRODUCTS = range(3)  # the columns of a factored weight's multiples; the products' go on to the end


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
    def updates(self) -> Entries | Products:
        """Return each site's trained weight minus the starting weight. Call this once, after the last step."""


def linear_weight(
    first: Tensor, offsets: Tensor | None, config: TrainConfig, direction: AffineStep, *, jobs: int, inputs: int
) -> LinearWeight | None:
    """Return an object that runs SGD on many sites' copies of a linear weight, or None to use ordinary gradients.

    The sizes decide which representation is cheapest.

    Args:
        first: The starting weight.
        offsets: This weight's part of `direction.offsets`.
        config: The optimiser's settings.
        direction: What the algorithm makes of a gradient.
        jobs: The number of copies.
        inputs: The most input vectors that any copy will see in the round.
    """
    plain_sgd = config.optimizer == "sgd" and not config.clip_grad_norm and config.precision == "full"
    if not plain_sgd or first.numel() < _LEAST_WEIGHTS:
        return None
    if inputs * sum(first.shape) < first.numel():
        return Factored(first, offsets, config, direction, jobs=jobs, inputs=inputs)
    return None if config.momentum or config.weight_decay or not direction.is_plain else Fused(first, jobs)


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

    def updates(self) -> Entries:
        return Entries(self._weights.sub_(self.first).flatten(1))


class Factored(LinearWeight):
    """Stores each site's change to a linear layer's weight in low-rank form, which is cheaper for few inputs per round.

    The weight is a sum of multiples of the starting weight, of the site's offset, and of the outer product of each past
    input and its output gradient. An affine step of SGD with momentum and weight decay keeps it such a sum, so the
    usual optimiser can step those multiples.
    """

    def __init__(
        self,
        first: Tensor,
        offsets: Tensor | None,
        config: TrainConfig,
        direction: AffineStep,
        *,
        jobs: int,
        inputs: int,
    ) -> None:
        super().__init__(first)
        self._offsets = offsets
        self._direction = direction
        self._gradients, self._inputs = (first.new_zeros(jobs, inputs, width) for width in first.shape)
        self._multiples = first.new_zeros(jobs, _PRODUCTS + inputs, dtype=torch.float64)
        self._multiples[:, _FIRST] = 1
        self._optimizer = BatchedOptimizer(self._multiples, config)
        # A pull towards the starting weight, as FedProx has, leaves that weight's multiple at 1.
        self._shrinks = bool(config.weight_decay or direction.weights + direction.start)
        self._filled = [0] * jobs

    def forward(self, rows: Rows, inputs: Tensor) -> Tensor:
        outputs = inputs @ self.first.T
        if not (filled := max(self._filled[row] for row in rows.numbers)):
            return outputs
        multiples = rows.take(self._multiples)[:, None, : _PRODUCTS + filled].to(inputs.dtype)
        if self._shrinks:
            outputs = outputs * multiples[:, :, _FIRST, None]
        if self._offsets is not None:
            outputs = outputs.addcmul(inputs @ rows.take(self._offsets).mT, multiples[:, :, _OFFSET, None])
        likeness = inputs @ rows.take(self._inputs[:, :filled]).mT
        return outputs.baddbmm_(likeness * multiples[:, :, _PRODUCTS:], rows.take(self._gradients[:, :filled]))

    def step(self, rows: Rows, inputs: Tensor, gradients: Tensor, rates: Sequence[float]) -> None:
        count = inputs.shape[1]
        starts = [self._filled[row] for row in rows.numbers]
        if max(starts) + count > self._inputs.shape[1]:
            raise Unsuited("a linear layer gets more rows than it did in the probe")
        direction = rows.take(self._multiples) * self._direction.weights
        direction[:, _FIRST] += self._direction.start
        direction[:, _OFFSET] += 1
        products = direction[:, _PRODUCTS:]
        if min(starts) == max(starts):
            self._keep(rows.index, starts[0], inputs, gradients)
            products[:, starts[0] : starts[0] + count] = self._direction.gradient
        else:
            for place, (row, start) in enumerate(zip(rows.numbers, starts, strict=True)):
                self._keep(row, start, inputs[place], gradients[place])
                products[place, start : start + count] = self._direction.gradient
        for row in rows.numbers:
            self._filled[row] += count
        self._optimizer.step(rows, direction, rates)

    def updates(self) -> Products:
        dtype = self.first.dtype
        drifts = []
        if self._shrinks:
            drifts.append(((self._multiples[:, _FIRST] - 1).to(dtype), self.first[None]))
        if self._offsets is not None:
            drifts.append((self._multiples[:, _OFFSET].to(dtype), self._offsets))
        return Products(self._gradients.mul_(self._multiples[:, _PRODUCTS:, None].to(dtype)), self._inputs, drifts)

    def _keep(self, index: int | slice | Tensor, start: int, inputs: Tensor, gradients: Tensor) -> None:
        new = slice(start, start + inputs.shape[-2])
        self._inputs[index, new] = inputs
        self._gradients[index, new] = gradients
