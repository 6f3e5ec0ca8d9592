"""The codec that does no compression."""

from typing import ClassVar

from torch import Tensor

from umbel.common.codecs.base import Codec, CodecContext
from umbel.common.protocol.binary import Reader


class Dense(Codec):
    """Sends every entry, in its parameter's own dtype."""

    name: ClassVar[str] = "none"
    lossy: ClassVar[bool] = False
    unbiased: ClassVar[bool] = True

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        return bytes(context.layout.pack_vector(update))

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        return context.layout.unpack_vector(reader)
