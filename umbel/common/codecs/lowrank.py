"""Quantised low-rank factors, found by subspace iteration as in PowerSGD (Vogels et al. 2019)."""

import math
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import Codec, CodecContext
from umbel.common.codecs.quantise import nearest_levels, pack_levels, pack_rounded, read_levels, read_rounded
from umbel.common.model.layout import Layout
from umbel.common.wire.binary import Reader, to_bytes

_ITERATIONS = 2
_SPARE_DIRECTIONS = 3  # searched beside the wanted ones, so that few iterations are enough
_TOP_WEIGHT = 127


class _Matrix(NamedTuple):
    """A weight tensor's place in the flat vector, as a matrix. A bias that follows it counts as one more column."""

    start: int
    rows: int
    columns: int
    biased: bool

    def views(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        end = self.start + self.rows * self.columns
        bias = vector[end : end + self.rows * self.biased].view(self.rows, int(self.biased))
        return vector[self.start : end].view(self.rows, self.columns), bias


class LowRank(Codec):
    """A codec that sends each matrix of an update as quantised low-rank factors. Small tensors are only quantised."""

    name: ClassVar[str] = "lowrank"

    rank: int = Field(2, ge=1, description="Outer products for each matrix.")
    bits: int = Field(4, ge=1, le=12, description="Bits for each entry of a factor.")

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        matrices, others = self._divide(context.layout)
        parts = [self._encode_matrix(*matrix.views(update), context.generator) for matrix in matrices]
        return b"".join(parts + [pack_rounded(update[other], self.bits) for other in others])

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        matrices, others = self._divide(context.layout)
        update = torch.empty(context.layout.size, device=reader.device)
        # The factors are integers, so their product is exact, and the same on any hardware, in a type that holds it.
        exact = torch.float32 if self.rank * _TOP_WEIGHT * 4**self.bits < 2**24 else torch.float64
        for matrix in matrices:
            scale = reader.tensor(1)
            weights = reader.tensor(self.rank, torch.int8)
            length = matrix.rows + matrix.columns + matrix.biased
            levels = read_levels(reader, self.rank * length, self.bits).view(self.rank, length).to(exact)
            left, *rights = levels.split([matrix.rows, matrix.columns, int(matrix.biased)], dim=1)
            for view, right in zip(matrix.views(update), rights, strict=True):
                torch.mul(((left.T * weights) @ right).float(), scale, out=view)
        for other in others:
            update[other] = read_rounded(reader, other.stop - other.start, self.bits)
        return update

    def _encode_matrix(self, weight: Tensor, bias: Tensor, generator: torch.Generator) -> bytes:
        size = max(abs(float(bound)) for part in (weight, bias) if part.numel() for bound in torch.aminmax(part))
        unit = min(1 / size, 1e30) if size else 0.0  # the work is done on the matrix times this, so nothing overflows

        def from_left(left: Tensor) -> Tensor:
            left = (left * unit).to(weight.dtype)
            return torch.cat([left @ weight, left @ bias], dim=1).double()

        def from_right(right: Tensor) -> Tensor:
            right = (right * unit).to(weight.dtype)
            return (right[:, : weight.shape[1]] @ weight.T + right[:, weight.shape[1] :] @ bias.T).double()

        width = min(self.rank + _SPARE_DIRECTIONS, len(weight))
        right = torch.randn(width, weight.shape[1] + bias.shape[1], generator=generator).to(weight.device)
        for _ in range(_ITERATIONS):
            basis = torch.linalg.qr(from_right(right).T).Q.T
            right = from_left(basis)
        directions = torch.linalg.eigh(right @ right.T).eigenvectors.flip(1).T[: self.rank] @ basis
        # Each step is fitted to the rounded result of the one before, and so makes up for some of its error.
        left = self._round(directions)
        projected = from_left(left)
        gram = left @ left.T
        right = self._round(torch.linalg.pinv(gram, hermitian=True) @ projected)
        scales = torch.linalg.pinv(gram * (right @ right.T), hermitian=True) @ (projected * right).sum(1)
        step = scales.abs().max() / _TOP_WEIGHT
        weights = (scales / step).nan_to_num_().round_().to(torch.int8)
        header = to_bytes((step / (unit or 1)).float()) + to_bytes(weights)
        return header + pack_levels(torch.cat([left, right], dim=1), self.bits)

    def _round(self, rows: Tensor) -> Tensor:
        return torch.stack([nearest_levels(row, self.bits) for row in rows.float()]).double()

    def _divide(self, layout: Layout) -> tuple[list[_Matrix], list[slice]]:
        """Split the model's tensors into the matrices that are worth factoring, and the slices of all the others."""
        matrices: list[_Matrix] = []
        others = []
        start = 0
        open_rows = 0
        for slot in layout.shared:
            rows, columns = (slot.shape[0], math.prod(slot.shape[1:])) if len(slot.shape) > 1 else (1, slot.size)
            if open_rows and slot.shape == (open_rows,) and slot.name.endswith("bias"):
                matrices[-1] = matrices[-1]._replace(biased=True)
                open_rows = 0
            elif self.rank * (rows + columns) < slot.size:
                matrices.append(_Matrix(start, rows, columns, biased=False))
                open_rows = rows
            elif slot.size:
                others.append(slice(start, start + slot.size))
                open_rows = 0
            start += slot.size
        return matrices, others
