"""The updates of several sites, kept on their device in the form that training left them in.

A linear layer's update is a product of two thin matrices: the gradients at the layer's outputs, and its inputs. The sum
of many sites' updates, and each update's norm, follow from those factors at a fraction of the cost of the products. So
no site's update is built unless some later step needs its entries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from umbel.common.model.nested import to_device

_BLOCK = 1 << 16  # entries that a CPU converts to float64 at once, in a buffer that fits its cache
_AVERAGED = 64  # updates; with more, rounding in float32 could exceed the margin that clipping leaves for it
_SURELY_FINITE = 1e30  # no entry of an update overflows float32 while a bound on its norm is below this
_ROUNDING = 2.0**-20  # covers the rounding of a product in float32, as a share of the norms of its terms

Index = slice | Tensor


@dataclass(frozen=True)
class Entries:
    """A run of consecutive entries of several sites' updates, as a matrix with a row for each site."""

    values: Tensor

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def take(self, rows: Index) -> Self:
        return type(self)(self.values[rows])

    def scaled(self, factors: Tensor) -> Self:
        return type(self)(self.values * factors[:, None])

    def write(self, out: Tensor) -> None:
        out.copy_(self.values)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return weights @ self.values

    def norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.values, dim=1, dtype=torch.float64)

    def norm_bounds(self) -> Tensor:
        return torch.linalg.vector_norm(self.values, dim=1)


@dataclass(frozen=True)
class Products:
    """Several sites' updates to one linear layer's weight. Site i's is `descents[i].T @ inputs[i]`, plus any `drifts`.

    Attributes:
        descents: For each site and each input that it has trained on, the step that the layer's outputs took.
        inputs: Those inputs.
        drifts: Pairs of a number and a matrix like the weight for each site, whose products are added to the updates.
            Weight decay adds one, and so does SCAFFOLD's correction.
    """

    descents: Tensor
    inputs: Tensor
    drifts: Sequence[tuple[Tensor, Tensor]] = ()

    @property
    def width(self) -> int:
        return self.descents.shape[2] * self.inputs.shape[2]

    def take(self, rows: Index) -> Self:
        drifts = [(amounts[rows], _rows_of(matrices, rows)) for amounts, matrices in self.drifts]
        return type(self)(self.descents[rows], self.inputs[rows], drifts)

    def scaled(self, factors: Tensor) -> Self:
        drifts = [(amounts * factors, matrices) for amounts, matrices in self.drifts]
        return type(self)(self.descents * factors[:, None, None], self.inputs, drifts)

    def write(self, out: Tensor) -> None:
        out = out.unflatten(1, (self.descents.shape[2], -1))
        torch.bmm(self.descents.mT, self.inputs, out=out)
        for amounts, matrices in self.drifts:
            out.addcmul_(matrices, amounts[:, None, None])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        descents = self.descents * weights[:, None, None]
        total = (descents.flatten(0, 1).T @ self.inputs.flatten(0, 1)).view(-1)
        for amounts, matrices in self.drifts:
            if len(matrices) == 1:
                total.addcmul_(matrices.reshape(-1), amounts @ weights)
            else:
                total.addmv_(matrices.flatten(1).T, amounts * weights)
        return total

    def norms(self) -> Tensor:
        """Return each update's norm, raised by the most that rounding could add when the update is multiplied out.

        The squared norm of a product is the inner product of its factors' Gram matrices. Clipping relies on the result,
        so it must not be too small even where the terms of the product nearly cancel.
        """
        if self.drifts:
            self.write(built := self.inputs.new_empty(len(self.inputs), self.width))
            return Entries(built).norms() + _ROUNDING * self.norm_bounds()
        descents = self.descents.double()
        inputs = self.inputs.double()
        products = (descents @ descents.mT).mul_(inputs @ inputs.mT)
        terms = products.diagonal(dim1=1, dim2=2).sqrt().sum(1)
        return products.sum((1, 2)).clamp_(min=0).sqrt_() + _ROUNDING * terms

    def norm_bounds(self) -> Tensor:
        bounds = _norms(self.descents) * _norms(self.inputs)
        for amounts, matrices in self.drifts:
            bounds += amounts.abs() * _norms(matrices)
        return bounds


class Updates:
    """The flat updates of one or more sites. A real site has one, and a simulation those of a whole client batch.

    Args:
        blocks: The runs of entries that make up each update, in the order of the model's layout.
        like: Any tensor of the updates' dtype and device whose first dimension is the sites.
    """

    def __init__(self, blocks: Sequence[Entries | Products], like: Tensor) -> None:
        self._blocks = blocks
        self._like = like.new_empty(len(like), 0)

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        """Return the updates that are the rows of `matrix`, without a copy."""
        return cls([Entries(matrix)], matrix)

    @classmethod
    def of_vectors(cls, vectors: Sequence[Tensor]) -> Self:
        """Return the updates that are these flat vectors. A single vector is not copied."""
        return cls.of(vectors[0][None] if len(vectors) == 1 else torch.stack(list(vectors)))

    def __len__(self) -> int:
        return len(self._like)

    def matrix(self) -> Tensor:
        """Return the updates as the rows of one matrix, which is built at the first call. Don't change it in place."""
        first = self._blocks[0]
        if len(self._blocks) == 1 and isinstance(first, Entries):
            return first.values
        widths = [block.width for block in self._blocks]
        matrix = self._like.new_empty(len(self), sum(widths))
        for block, out in zip(self._blocks, matrix.split(widths, 1), strict=True):
            block.write(out)
        self._blocks = [Entries(matrix)]
        return matrix

    def take(self, rows: Sequence[int]) -> Self:
        """Return the updates at these positions, in this order. Consecutive ones are not copied."""
        if list(rows) == list(range(len(self))):
            return self
        index = as_index(rows, self._like.device)
        return type(self)([block.take(index) for block in self._blocks], self._like[index])

    @cached_property
    def norms(self) -> Tensor:
        """Each update's L2 norm in float64, on the updates' device. Rounding never makes one too small."""
        norms = [block.norms() for block in self._blocks]
        return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms), dim=0)

    def scaled(self, factors: Tensor) -> Self:
        """Return each update times its own factor, which must not be negative."""
        narrow = factors.to(self._like.dtype)
        scaled = type(self)([block.scaled(narrow) for block in self._blocks], self._like)
        if len(self) > 1 and "norms" in vars(self):
            scaled.norms = self.norms * narrow * (1 + _ROUNDING)
        return scaled

    def finite(self) -> list[bool]:
        """Return for each update whether all its entries are finite. Only an update near overflow is built for that."""
        bounds = torch.stack([block.norm_bounds() for block in self._blocks]).sum(0).tolist()
        return [
            bound < _SURELY_FINITE or bool(self.take([row]).matrix().isfinite().all())
            for row, bound in enumerate(bounds)
        ]

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """Add the updates, each times its float64 weight, to the float64 vector `total`.

        A few dozen updates at a time are first averaged in their own dtype, in which their sum could overflow.
        """
        if len(self) == 1:
            add_widened(total, self.matrix()[0], float(weights))
            return
        for number, part in enumerate(to_device(weights, total.device).split(_AVERAGED)):
            blocks = [block.take(slice(number * _AVERAGED, (number + 1) * _AVERAGED)) for block in self._blocks]
            whole = part.sum().clamp(min=1)
            shares = (part / whole).to(self._like.dtype)
            total.addcmul_(torch.cat([block.weighted_sum(shares) for block in blocks]).double(), whole)


def add_widened(total: Tensor, vector: Tensor, weight: float) -> None:
    """Add `weight` times `vector` to the float64 vector `total`, without making a float64 copy of all of `vector`."""
    if not total.is_cpu:
        total.add_(vector, alpha=weight)  # a GPU converts each entry as it reads it
        return
    widened = total.new_empty(min(_BLOCK, len(vector)))
    for part, block in zip(total.split(_BLOCK), vector.split(_BLOCK), strict=True):
        part.add_(widened[: len(block)].copy_(block), alpha=weight)


def as_index(rows: Sequence[int], device: torch.device) -> Index:
    """Return an index that selects these rows of a tensor: a slice, which copies nothing, if they are consecutive."""
    first = rows[0] if rows else 0
    if list(rows) == list(range(first, first + len(rows))):
        return slice(first, first + len(rows))
    return to_device(torch.tensor(rows), device)


def _rows_of(matrices: Tensor, rows: Index) -> Tensor:
    """Select some sites' matrices, unless one matrix stands for every site's."""
    return matrices if len(matrices) == 1 else matrices[rows]


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2))
