"""Low rank on bases that all sites share, after PowerSGD (Vogels et al. 2019), but with one sum in a round.

For each matrix M the server sends orthonormal U and V. With A = M V and B = (I - V V') M' U:

    site:    send A and B
    server:  decode A V' + U B', which is an orthogonal projection of the mean M
             and then make U and V from its M V and M' U, which is one step of subspace iteration
"""

from collections.abc import Iterator
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import CodecContext
from umbel.common.codecs.linear import LinearCodec
from umbel.common.model.layout import Slot
from umbel.common.seeding import torch_generator


class SharedLowRank(LinearCodec):
    """Sends each matrix's projections onto `rank` left and right directions that all sites share.

    The server updates the directions from each round's sum. Tensors that are too small to factor are sent whole.
    """

    name: ClassVar[str] = "shared-lowrank"

    rank: int = Field(6, ge=1, description="Directions on each side of a matrix.")

    def first_shared(self, context: CodecContext) -> dict[str, Tensor]:
        generator = torch_generator(context.seed, "bases")
        return {
            f"{slot.name}.{side}": _orthonormal(torch.randn(length, self.rank, generator=generator))
            for slot in context.layout.shared
            if (sides := self._sides(slot))
            for side, length in zip("UV", sides, strict=True)
        }

    def project(self, update: Tensor, context: CodecContext) -> Tensor:
        parts = []
        for slot, part in zip(context.layout.shared, context.layout.split(update), strict=True):
            if sides := self._sides(slot):
                left, right = _bases(slot, context, update)
                matrix = part.reshape(sides)
                parts += [matrix @ right, _orthogonal_part(right, matrix.T @ left)]
            else:
                parts.append(part)
        return torch.cat([part.reshape(-1) for part in parts])

    def lift(self, coefficients: Tensor, context: CodecContext) -> Tensor:
        parts = []
        for slot, first, second in self._split(coefficients, context):
            if second is None:
                parts.append(first)
            else:
                left, right = _bases(slot, context, coefficients)
                parts.append((first @ right.T + left @ _orthogonal_part(right, second).T).view(-1))
        return torch.cat(parts)

    def next_shared(self, mean: Tensor, context: CodecContext) -> dict[str, Tensor]:
        shared = {}
        for slot, first, second in self._split(mean, context):
            if second is not None:
                left, right = _bases(slot, context, mean)
                shared[f"{slot.name}.U"] = _orthonormal(first)
                shared[f"{slot.name}.V"] = _orthonormal(_orthogonal_part(right, second) + right @ (first.T @ left))
        return shared

    def _sides(self, slot: Slot) -> tuple[int, int] | None:
        """Return a tensor's rows and columns as a matrix, or None if factoring would not make the tensor smaller."""
        if len(slot.shape) < 2 or not slot.size:
            return None
        sides = slot.shape[0], slot.size // slot.shape[0]
        return sides if self.rank * sum(sides) < slot.size else None

    def _split(self, coefficients: Tensor, context: CodecContext) -> Iterator[tuple[Slot, Tensor, Tensor | None]]:
        """Split a flat compressed update by tensor, and yield each tensor's description with its two low-rank factors.

        A tensor that is too small to factor comes with its plain entries and None instead.
        """
        start = 0
        for slot in context.layout.shared:
            sides = self._sides(slot)
            part = coefficients[start : start + (self.rank * sum(sides) if sides else slot.size)]
            start += len(part)
            if sides:
                factors = part.view(-1, self.rank)
                yield slot, factors[: sides[0]], factors[sides[0] :]
            else:
                yield slot, part, None


def _bases(slot: Slot, context: CodecContext, like: Tensor) -> tuple[Tensor, Tensor]:
    return context.shared[f"{slot.name}.U"].to(like), context.shared[f"{slot.name}.V"].to(like)


def _orthogonal_part(basis: Tensor, columns: Tensor) -> Tensor:
    """Return the part of the columns that is orthogonal to the basis."""
    return columns - basis @ (basis.T @ columns)


def _orthonormal(columns: Tensor) -> Tensor:
    return torch.linalg.qr(columns.double()).Q.float().contiguous()
