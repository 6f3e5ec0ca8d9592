"""Showing a codec only the portion of the weights that a site sends in a round, as if the model had no others."""

from dataclasses import dataclass, replace

from torch import Tensor

from umbel.common.codecs import CodecContext
from umbel.common.codecs.linear import RoundMap
from umbel.common.model.portion import Portion


def narrowed(context: CodecContext, portion: Portion) -> CodecContext:
    """Return the codec's context for a message that holds only this portion of an update."""
    if portion.is_whole:
        return context
    return replace(context, layout=portion.layout, reference=portion.of(context.reference))


@dataclass(frozen=True, kw_only=True)
class PortionMap(RoundMap):
    """A `RoundMap` that takes only a portion of each update into the secure sum. Its `context` is `narrowed`."""

    portion: Portion

    def project(self, update: Tensor) -> Tensor:
        return super().project(self.portion.take(update))

    def lift(self, coefficients: Tensor) -> Tensor:
        return self.portion.put(super().lift(coefficients))
