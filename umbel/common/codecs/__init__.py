"""Codecs, which compress an update to bytes and back. Defining a named `Codec` in a file here registers it."""

from umbel.common.codecs.base import Codec, CodecContext, SyntheticShape
from umbel.common.codecs.linear import LinearCodec
from umbel.common.config.catalog import Catalog

CODECS: Catalog[Codec] = Catalog(Codec, __name__, key="codec")

__all__ = ["CODECS", "Codec", "CodecContext", "LinearCodec", "SyntheticShape"]
