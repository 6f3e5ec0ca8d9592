"""The lattice code of QuAFL (Zakerinia et al. 2024), with a checksum that detects a wrongly decoded model."""

import math
import struct
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from umbel.common.codecs.base import Codec, CodecContext
from umbel.common.codecs.dense import Dense
from umbel.common.codecs.packing import pack, unpack
from umbel.common.codecs.quantise import CHUNK, uniform_source
from umbel.common.errors import WireError
from umbel.common.model.layout import Layout
from umbel.common.wire.binary import Reader, to_bytes

EXACT = 2  # the attempt at which nothing is rounded
_MORE_BITS = 4
_FINEST = 2.0**-23  # of a tensor's largest entry: float32 holds no more, and the points then fit in 32 bits


class OutOfRange(WireError):
    """A lattice message can't be decoded, since the receiver's model is too far from the sender's."""


class Lattice(Codec):
    """QuAFL's codec, which rounds each weight to a grid and sends only the grid index modulo 2^bits.

    Of the grid points that fit, the receiver takes the one nearest its own weight, so the two models must be close.
    """

    name: ClassVar[str] = "lattice"
    unbiased: ClassVar[bool] = True
    wants_feedback: ClassVar[bool] = False
    keyed: ClassVar[bool] = True

    bits: int = Field(8, ge=3, le=16, description="Bits for each entry.")
    margin: float = Field(2.0, ge=1, le=1000, description="The code's range, over the distance that is expected.")
    step: float | None = Field(
        None, gt=0, description="A fixed step of the grid. Unset: each tensor's follows `margin`."
    )

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        sizes = context.layout.sizes
        steps = self._steps(update, context)
        points = torch.empty(len(update), dtype=torch.int32, device=update.device)
        uniform = uniform_source(context.generator, update.device)
        for part, rounded, step in zip(update.split(sizes), points.split(sizes), steps.tolist(), strict=True):
            for values, target in zip(part.split(CHUNK), rounded.split(CHUNK), strict=True):
                target.copy_(values.double().div(step).add_(uniform(len(values))).floor_())
        header = to_bytes(steps)
        return header + _checksum(header, points) + pack(points.bitwise_and_(2**self.bits - 1), self.bits)

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        layout = context.layout
        half = 2 ** (self.bits - 1)
        steps = reader.tensor(len(layout.sizes))
        checksum = reader.take(4)
        if not all(0 < step < math.inf for step in steps.tolist()):
            raise WireError("it holds a step that is not a positive number")
        points = unpack(reader, layout.size, self.bits).int()
        own = torch.zeros_like(points, dtype=layout.dtype) if context.own is None else context.own
        result = torch.empty_like(own)
        parts = (whole.split(layout.sizes) for whole in (points, own, result))
        for *tensors, step in zip(*parts, steps.tolist(), strict=True):
            for found, key, target in zip(*(tensor.split(CHUNK) for tensor in tensors), strict=True):
                lowest = key.div(step).round_().clamp_(-(2**30), 2**30).int().sub_(half)
                found.sub_(lowest).bitwise_and_(2 * half - 1).add_(lowest)
                target.copy_(found).mul_(step)
        if checksum != _checksum(to_bytes(steps), points):
            raise OutOfRange("the two models differ by more than the lattice code's range")
        return result

    def _steps(self, update: Tensor, context: CodecContext) -> Tensor:
        largest = extents(update, context.layout)
        if self.step:
            steps = torch.full_like(largest, self.step)
        else:
            expected = largest if context.distances is None else context.distances
            steps = expected * self.margin / (2 ** (self.bits - 1) - 1)
        return steps.maximum(largest * _FINEST).clamp(1e-37, 1e38).float()


def for_attempt(codec: Codec, attempt: int) -> Codec:
    """Return the codec for resending a model after `attempt` lattice-coded messages were too far off to be decoded.

    That is `codec` itself at first, then a lattice with more range at the same step, and then the uncompressed codec.
    """
    if not isinstance(codec, Lattice) or attempt == 0:
        return codec
    if attempt >= EXACT:
        return Dense()
    return codec.model_copy(update={"bits": codec.bits + _MORE_BITS, "margin": codec.margin * 2**_MORE_BITS})


def extents(vector: Tensor, layout: Layout) -> Tensor:
    """Return, on the CPU, the largest absolute value in each parameter tensor's part of the flat `vector`."""
    bounds = [torch.stack(part.aminmax()) if len(part) else part.new_zeros(2) for part in vector.split(layout.sizes)]
    return torch.stack(bounds).abs().amax(dim=1).double().cpu()


def _checksum(header: bytes, points: Tensor) -> bytes:
    return struct.pack("<I", crc32(points.cpu().numpy().data, crc32(header)))
