"""The codec that does no compression."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from umbel.common.codecs.base import CodecContext, RoundTrips
from umbel.common.codecs.linear import LinearCodec
from umbel.common.wire.binary import Reader


class Dense(LinearCodec):
    """Sends every entry, in its parameter's own dtype."""

    name: ClassVar[str] = "none"
    lossy: ClassVar[bool] = False
    unbiased: ClassVar[bool] = True

    def project(self, update: Tensor, context: CodecContext) -> Tensor:
        return update

    def lift(self, coefficients: Tensor, context: CodecContext) -> Tensor:
        return coefficients

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        return bytes(context.layout.pack_vector(update))

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        return context.layout.unpack_vector(reader)

    def round_trips(self, updates: Tensor, contexts: Sequence[CodecContext]) -> RoundTrips:
        layout = contexts[0].layout
        sizes = [sum(slot.size * slot.dtype.itemsize for slot in layout.shared)] * len(updates)
        if all(slot.dtype == updates.dtype for slot in layout.shared):
            return RoundTrips(updates, sizes)
        decoded = torch.empty_like(updates, dtype=layout.dtype)
        columns = (matrix.split(layout.sizes, dim=1) for matrix in (updates, decoded))
        for slot, part, rounded in zip(layout.shared, *columns, strict=True):
            rounded.copy_(part.to(slot.dtype))
        return RoundTrips(decoded, sizes)
