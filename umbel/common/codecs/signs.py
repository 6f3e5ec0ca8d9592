"""Codecs that send the entries' signs and a shared magnitude.

The magnitude is the mean absolute value of the entries that it replaces, which is the least-squares choice.
"""

from typing import ClassVar

import torch
from torch import Tensor

from umbel.common.codecs.base import Codec, CodecContext
from umbel.common.codecs.packing import pack, unpack
from umbel.common.codecs.quantise import mean_magnitude
from umbel.common.codecs.sparse import SparseCodec
from umbel.common.wire.binary import Reader, to_bytes


class Sign(Codec):
    """Sends one bit for each entry, and a scale for each tensor (Karimireddy et al. 2019)."""

    name: ClassVar[str] = "sign"

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        scales = torch.stack([mean_magnitude(part) for part in update.split(context.layout.sizes)])
        return to_bytes(scales) + _pack_signs(update)

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        scales = reader.tensor(len(context.layout.sizes))
        update = _read_signs(reader, context.layout.size)
        for part, scale in zip(update.split(context.layout.sizes), scales, strict=True):
            part.mul_(scale)
        return update


class Stc(SparseCodec):
    """Sends the largest entries exactly, and every other as a sign. This is the baseline of the 3SFC paper."""

    name: ClassVar[str] = "stc"

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        positions, code = self.pick(update, context.layout)
        top = update[positions]
        others = len(update) - len(positions)
        rest = mean_magnitude(update).double() * len(update) - top.double().abs().sum()
        scale = (rest / max(1, others)).clamp(min=0).float()
        return code + to_bytes(top.float()) + to_bytes(scale) + _pack_signs(update)

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        positions = self.read_positions(reader, context.layout)
        top = reader.tensor(len(positions))
        scale = reader.tensor(1)
        update = _read_signs(reader, context.layout.size).mul_(scale)
        update[positions] = top
        return update


class Ternary(SparseCodec):
    """Sparse ternary compression (Sattler et al. 2019): the positions and signs of the largest entries."""

    name: ClassVar[str] = "ternary"

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        positions, code = self.pick(update, context.layout)
        top = update[positions]
        return code + to_bytes(mean_magnitude(top)) + _pack_signs(top)

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        positions = self.read_positions(reader, context.layout)
        scale = reader.tensor(1)
        update = torch.zeros(context.layout.size, device=reader.device)
        update[positions] = _read_signs(reader, len(positions)).mul_(scale)
        return update


def _pack_signs(values: Tensor) -> bytes:
    return pack(values.signbit().view(torch.uint8), 1)


def _read_signs(reader: Reader, count: int) -> Tensor:
    return unpack(reader, count, 1).view(torch.int8).mul_(-2).add_(1).float()
