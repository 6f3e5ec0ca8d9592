"""Unbiased stochastic quantisation (QSGD, Alistarh et al. 2017)."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import Codec, CodecContext
from umbel.common.codecs.packing import pack, unpack
from umbel.common.codecs.quantise import CHUNK, uniform_source
from umbel.common.protocol.binary import Reader, to_bytes


class Qsgd(Codec):
    """Rounds each entry at random to one of its two nearest levels, with the chances that keep its mean."""

    name: ClassVar[str] = "qsgd"
    unbiased: ClassVar[bool] = True
    wants_feedback: ClassVar[bool] = False  # at few bits the error is larger than the update, and would grow

    bits: int = Field(8, ge=1, le=16, description="There are 2^bits levels.")
    scale: Literal["range", "norm"] = Field(
        "range", description="A tensor's levels span its least to its largest entry, or plus and minus its norm."
    )

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        top = 2**self.bits - 1
        sizes = context.layout.sizes
        bounds = torch.stack([self._bounds(part) for part in update.split(sizes)]).float()
        levels = torch.empty(len(update), dtype=torch.uint8 if self.bits <= 8 else torch.int32, device=update.device)
        uniform = uniform_source(context.generator, update.device)
        for part, rounded, (low, high) in zip(update.split(sizes), levels.split(sizes), bounds.tolist(), strict=True):
            step = max((high - low) / top, 1e-37)
            for values, target in zip(part.split(CHUNK), rounded.split(CHUNK), strict=True):
                target.copy_((values - low).div_(step).add_(uniform(len(values))).clamp_(0, top))  # truncates
        return to_bytes(bounds) + pack(levels, self.bits)

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        sizes = context.layout.sizes
        bounds = reader.tensor(2 * len(sizes)).view(-1, 2)
        # CUDA divides by a number as it would multiply by the inverse, and both ends need the same bits.
        steps = ((bounds[:, 1] - bounds[:, 0]).cpu() / (2**self.bits - 1)).to(bounds.device)
        update = unpack(reader, context.layout.size, self.bits).float()
        for part, low, step in zip(update.split(sizes), bounds[:, 0], steps, strict=True):
            part.mul_(step).add_(low)
        return update

    def _bounds(self, values: Tensor) -> Tensor:
        if not len(values):
            return values.new_zeros(2)
        if self.scale == "range":
            return torch.stack(torch.aminmax(values))
        norm = (
            torch.stack([part.double().square_().sum() for part in values.split(CHUNK)]).sum().sqrt().to(values.dtype)
        )
        return torch.stack([-norm, norm])
