"""Codecs that send the entries' signs and a shared magnitude.

The magnitude is the mean absolute value of the entries that it replaces, which is the least-squares choice. Each row
is summed by itself, because the order in which a matrix's rows are summed, and so the last bit, depends on its shape.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from umbel.common.codecs.base import CodecContext
from umbel.common.codecs.packed import Counts, Messages, PackedCodec
from umbel.common.codecs.quantise import mean_magnitude
from umbel.common.codecs.sparse import SparseCodec
from umbel.common.model.layout import Layout


class Sign(PackedCodec):
    """Sends one bit for each entry, and a scale for each tensor (Karimireddy et al. 2019)."""

    name: ClassVar[str] = "sign"

    def counts(self, layout: Layout) -> Counts:
        return Counts(floats=len(layout.sizes), levels=layout.size)

    def compress(self, updates: Tensor, contexts: Sequence[CodecContext]) -> Messages:
        scales = [mean_magnitude(part) for update in updates for part in update.split(contexts[0].layout.sizes)]
        return Messages(torch.stack(scales).view(len(updates), -1), levels=_sign_bits(updates))

    def expand(self, messages: Messages, layout: Layout, out: Tensor) -> None:
        scales = messages.floats.to(out.device).split(1, dim=1)
        for part, scale in zip(out.copy_(_signs(messages.levels)).split(layout.sizes, dim=1), scales, strict=True):
            part.mul_(scale)


class Stc(SparseCodec):
    """Sends the largest entries exactly, and every other as a sign. This is the baseline of the 3SFC paper."""

    name: ClassVar[str] = "stc"

    def counts(self, layout: Layout) -> Counts:
        picked = self.picked(layout)
        return Counts(positions=picked, floats=picked + 1, levels=layout.size)

    def compress(self, updates: Tensor, contexts: Sequence[CodecContext]) -> Messages:
        layout = contexts[0].layout
        positions, top = self.pick(updates, layout)
        totals = torch.stack([mean_magnitude(update) for update in updates]).double() * layout.size
        rest = totals - torch.stack([row.double().abs().sum() for row in top])
        scales = (rest / max(1, layout.size - top.shape[1])).clamp(min=0)
        return Messages(torch.cat([top.float(), scales.float()[:, None]], dim=1), positions, _sign_bits(updates))

    def expand(self, messages: Messages, layout: Layout, out: Tensor) -> None:
        top, scales = messages.floats.to(out.device).tensor_split([-1], dim=1)
        out.copy_(_signs(messages.levels)).mul_(scales).scatter_(1, messages.positions, top)


class Ternary(SparseCodec):
    """Sparse ternary compression (Sattler et al. 2019): the positions and signs of the largest entries."""

    name: ClassVar[str] = "ternary"

    def counts(self, layout: Layout) -> Counts:
        picked = self.picked(layout)
        return Counts(positions=picked, floats=1, levels=picked)

    def compress(self, updates: Tensor, contexts: Sequence[CodecContext]) -> Messages:
        positions, top = self.pick(updates, contexts[0].layout)
        return Messages(torch.stack([mean_magnitude(row) for row in top])[:, None], positions, _sign_bits(top))

    def expand(self, messages: Messages, layout: Layout, out: Tensor) -> None:
        out.zero_().scatter_(1, messages.positions, _signs(messages.levels) * messages.floats.to(out.device))


def _sign_bits(values: Tensor) -> Tensor:
    return values.signbit().view(torch.uint8)


def _signs(bits: Tensor) -> Tensor:
    return bits.view(torch.int8).mul(-2).add_(1)
