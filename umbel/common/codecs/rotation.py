"""Compressing an update by quantising it after a shared random rotation (Suresh et al. 2017; Bonawitz et al. 2019)."""

from typing import ClassVar

from torch import Tensor

from umbel.common.codecs.base import CodecContext
from umbel.common.codecs.linear import LinearCodec


class Rotation(LinearCodec):
    """A codec for secure aggregation that compresses by quantisation alone, and drops no entry of the update.

    It is the identity map: secure aggregation does the random rotation, and the rounding to `secure_aggregation.bits`.
    """

    name: ClassVar[str] = "rotation"
    needs_sum: ClassVar[bool] = True

    def project(self, update: Tensor, context: CodecContext) -> Tensor:
        return update

    def lift(self, coefficients: Tensor, context: CodecContext) -> Tensor:
        return coefficients
