"""Sending only some of the model's tensors."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import CodecContext, RoundTrips
from umbel.common.codecs.linear import LinearCodec, round_trips_at_once
from umbel.common.errors import UsageError


class Subset(LinearCodec):
    """Sends only the named tensors, uncompressed. The model's other tensors keep their initial values."""

    name: ClassVar[str] = "subset"
    wants_feedback: ClassVar[bool] = False

    tensors: tuple[str, ...] = Field(min_length=1, description="A tensor is sent if its name holds one of these.")

    def project(self, update: Tensor, context: CodecContext) -> Tensor:
        return torch.cat(self._chosen(update, context), dim=-1)

    def lift(self, coefficients: Tensor, context: CodecContext) -> Tensor:
        update = coefficients.new_zeros(*coefficients.shape[:-1], context.layout.size)
        parts = self._chosen(update, context)
        for part, values in zip(parts, coefficients.split([part.shape[-1] for part in parts], -1), strict=True):
            part.copy_(values)
        return update

    def round_trips(self, updates: Tensor, contexts: Sequence[CodecContext]) -> RoundTrips:
        return round_trips_at_once(self, updates, contexts)

    def _chosen(self, update: Tensor, context: CodecContext) -> list[Tensor]:
        layout = context.layout
        named = {slot.name: each for slot, each in zip(layout.shared, update.split(layout.sizes, -1), strict=True)}
        for part in self.tensors:
            if not any(part in name for name in named):
                raise UsageError(
                    f"No tensor that trains has {part!r} in its name. The first is {next(iter(named))}.",
                    code="unknown-tensor",
                )
        return [each for name, each in named.items() if any(part in name for part in self.tensors)]
