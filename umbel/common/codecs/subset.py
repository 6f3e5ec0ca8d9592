"""Sending only some of the model's tensors."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import CodecContext
from umbel.common.codecs.linear import LinearCodec
from umbel.common.errors import UsageError


class Subset(LinearCodec):
    """Sends only the named tensors, uncompressed. The model's other tensors keep their initial values."""

    name: ClassVar[str] = "subset"
    wants_feedback: ClassVar[bool] = False

    tensors: tuple[str, ...] = Field(min_length=1, description="A tensor is sent if its name holds one of these.")

    def project(self, update: Tensor, context: CodecContext) -> Tensor:
        return torch.cat(self._chosen(update, context))

    def lift(self, coefficients: Tensor, context: CodecContext) -> Tensor:
        update = coefficients.new_zeros(context.layout.size)
        parts = self._chosen(update, context)
        for part, values in zip(parts, coefficients.split([len(part) for part in parts]), strict=True):
            part.copy_(values)
        return update

    def _chosen(self, update: Tensor, context: CodecContext) -> list[Tensor]:
        named = context.layout.named(update)
        for part in self.tensors:
            if not any(part in name for name in named):
                raise UsageError(
                    f"No tensor that trains has {part!r} in its name. The first is {next(iter(named))}.",
                    code="unknown-tensor",
                )
        return [each.view(-1) for name, each in named.items() if any(part in name for part in self.tensors)]
