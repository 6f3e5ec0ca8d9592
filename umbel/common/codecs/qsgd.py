"""Unbiased stochastic quantisation (QSGD, Alistarh et al. 2017)."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import CodecContext
from umbel.common.codecs.packed import Counts, Messages, PackedCodec
from umbel.common.codecs.quantise import CHUNK, uniform_source
from umbel.common.model.layout import Layout


class Qsgd(PackedCodec):
    """A codec that quantises each entry of an update by unbiased random rounding to one of its two nearest levels."""

    name: ClassVar[str] = "qsgd"
    unbiased: ClassVar[bool] = True
    wants_feedback: ClassVar[bool] = False  # at few bits the error is larger than the update, and would grow

    bits: int = Field(8, ge=1, le=16, description="There are 2^bits levels.")
    scale: Literal["range", "norm"] = Field(
        "range", description="A tensor's levels span its least to its largest entry, or plus and minus its norm."
    )

    def counts(self, layout: Layout) -> Counts:
        return Counts(floats=2 * len(layout.sizes), levels=layout.size, bits=self.bits)

    def compress(self, updates: Tensor, contexts: Sequence[CodecContext]) -> Messages:
        top = 2**self.bits - 1
        sizes = contexts[0].layout.sizes
        rows = [update.split_with_sizes(sizes) for update in updates]
        bounds = torch.stack([bound for parts in rows for part in parts for bound in self._bounds(part)])
        bounds = bounds.float().view(len(rows), -1, 2).cpu()
        levels = updates.new_empty(updates.shape, dtype=torch.uint8 if self.bits <= 8 else torch.int32)
        for parts, row, spans, context in zip(rows, levels, bounds.tolist(), contexts, strict=True):
            uniform = uniform_source(context.generator, updates.device)
            for part, rounded, (low, high) in zip(parts, row.split_with_sizes(sizes), spans, strict=True):
                step = max((high - low) / top, 1e-37)
                for start in range(0, part.numel(), CHUNK):
                    values = (part[start : start + CHUNK] - low).div_(step)
                    values.add_(uniform(values.numel())).clamp_(0, top)
                    rounded[start : start + CHUNK] = values.int()  # truncates, and faster than a cast to bytes
        return Messages(bounds.flatten(1), levels=levels)

    def expand(self, messages: Messages, layout: Layout, out: Tensor) -> None:
        # The steps are found on the CPU: CUDA would multiply by an inverse, and both ends need the same bits.
        lows, highs = messages.floats.view(len(out), -1, 2).unbind(2)
        steps = (highs - lows) / (2**self.bits - 1)
        for update, *numbers in zip(out.copy_(messages.levels), lows.tolist(), steps.tolist(), strict=True):
            for part, low, step in zip(update.split_with_sizes(layout.sizes), *numbers, strict=True):
                part.mul_(step).add_(low)

    def _bounds(self, values: Tensor) -> tuple[Tensor, Tensor]:
        if not values.numel():
            return values.new_zeros(()), values.new_zeros(())
        if self.scale == "range":
            return torch.aminmax(values)
        squares = [part.to(torch.float64, copy=True).square_().sum() for part in values.split(CHUNK)]
        norm = torch.stack(squares).sum().sqrt().to(values.dtype)
        return -norm, norm
