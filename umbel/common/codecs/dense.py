"""The codec that does no compression."""

from typing import ClassVar

from torch import Tensor

from umbel.common.codecs.base import CodecContext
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
