"""Unbiased stochastic quantisation (QSGD, Alistarh et al. 2017)."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import Codec, CodecContext
from umbel.common.codecs.packing import pack, unpack
from umbel.common.codecs.quantise import CHUNK, uniform_source
from umbel.common.wire.binary import Reader, from_bytes, to_bytes


class Qsgd(Codec):
    """A codec that quantises each entry of an update by unbiased random rounding to one of its two nearest levels."""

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
        parts = update.split_with_sizes(sizes)
        bounds = torch.stack([bound for part in parts for bound in self._bounds(part)]).float().view(-1, 2).cpu()
        levels = torch.empty(len(update), dtype=torch.uint8 if self.bits <= 8 else torch.int32, device=update.device)
        uniform = uniform_source(context.generator, update.device)
        for part, rounded, (low, high) in zip(parts, levels.split_with_sizes(sizes), bounds.tolist(), strict=True):
            step = max((high - low) / top, 1e-37)
            for start in range(0, part.numel(), CHUNK):
                values = (part[start : start + CHUNK] - low).div_(step)
                rounded[start : start + CHUNK] = values.add_(uniform(values.numel())).clamp_(0, top)  # truncates
        return to_bytes(bounds) + pack(levels, self.bits)

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        sizes = context.layout.sizes
        # The steps are found on the CPU: CUDA would multiply by an inverse, and both ends need the same bits.
        lows, highs = from_bytes(reader.take(8 * len(sizes)), torch.float32).view(-1, 2).T
        steps = (highs - lows) / (2**self.bits - 1)
        update = unpack(reader, context.layout.size, self.bits).float()
        for part, low, step in zip(update.split_with_sizes(sizes), lows.tolist(), steps.tolist(), strict=True):
            part.mul_(step).add_(low)
        return update

    def _bounds(self, values: Tensor) -> tuple[Tensor, Tensor]:
        if not values.numel():
            return values.new_zeros(()), values.new_zeros(())
        if self.scale == "range":
            return torch.aminmax(values)
        squares = [part.to(torch.float64, copy=True).square_().sum() for part in values.split(CHUNK)]
        norm = torch.stack(squares).sum().sqrt().to(values.dtype)
        return -norm, norm
