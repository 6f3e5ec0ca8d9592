"""What the synthetic-data codecs share: the model as a function of a flat vector, and the message's layout."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.func import functional_call

from umbel.common.codecs.base import Codec, CodecContext, SyntheticShape
from umbel.common.codecs.quantise import pack_rounded, read_rounded
from umbel.common.errors import UsageError
from umbel.common.model.devices import exact_convolutions
from umbel.common.wire.binary import Reader, to_bytes

_FLOAT16_MAX = 65504.0


class SyntheticCodec(Codec):
    """The base of the codecs that send made-up inputs, their soft labels and one scale.

    The receiver takes its model's gradients on those examples, and so turns them back into an update.
    """

    synthetic: ClassVar[bool] = True

    bits: int = Field(8, ge=2, le=16, description="Bits for each entry of a synthetic input.")

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of synthetic examples."""

    @abstractmethod
    def expand(self, inputs: Tensor, labels: Tensor, context: CodecContext) -> Tensor:
        """Turn synthetic examples into a model update, before scaling. It's differentiable if they need gradients."""

    @abstractmethod
    def fit(self, direction: Tensor, size: float, context: CodecContext) -> tuple[Tensor, Tensor]:
        """Optimise synthetic inputs and labels so that they decode to an update with this unit `direction` and norm."""

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        size = float(update.double().norm())
        context.model.eval()
        with torch.enable_grad():
            inputs, labels = self.fit(update / size, size, context) if size > 1e-30 else self.noise(context)
        examples = b"".join(pack_rounded(row, self.bits) for row in inputs.detach().nan_to_num(0, 0, 0).flatten(1))
        examples += to_bytes(labels.detach().nan_to_num().clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half())
        # The scale is for what the receiver will really get, after the rounding.
        direction = self._direction(Reader(examples, update.device), context).double()
        return to_bytes(self.scale(direction, update.double(), context).float().nan_to_num(0, 0, 0)) + examples

    def scale(self, direction: Tensor, update: Tensor, context: CodecContext) -> Tensor:
        """Return the least-squares factor that scales `direction`, the decoded synthetic examples, to `update`."""
        return direction @ update / direction.square().sum()

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        scale = reader.tensor(1)
        direction = self._direction(reader, context)
        return direction * scale if scale != 0 else torch.zeros_like(direction)

    def noise(self, context: CodecContext) -> tuple[Tensor, Tensor]:
        """Return random inputs and labels from which to optimise synthetic examples, as real ones could leak."""
        shape = _shape(context)
        device = context.reference.vector.device
        inputs = torch.randn(self.count, *shape.inputs, generator=context.generator)
        labels = torch.randn(self.count, shape.classes, generator=context.generator)
        return (0.1 * inputs).to(device).requires_grad_(), (0.1 * labels).to(device).requires_grad_()

    def _direction(self, reader: Reader, context: CodecContext) -> Tensor:
        shape = _shape(context)
        rows = [read_rounded(reader, math.prod(shape.inputs), self.bits) for _ in range(self.count)]
        labels = reader.tensor(self.count * shape.classes, torch.float16).float().view(self.count, -1)
        context.model.eval()
        with torch.enable_grad(), exact_convolutions():  # the two ends may compute on different devices
            return self.expand(torch.stack(rows).view(self.count, *shape.inputs), labels, context).detach()


def model_at(vector: Tensor, context: CodecContext) -> Callable[..., Any]:
    """Return a function that runs the model with the flat `vector` as its parameters, and leaves the model unchanged.

    The buffers come from `context.reference`, the weights that sender and receiver both hold.
    """
    layout = context.layout
    tensors = {slot.name: part.to(slot.dtype) for slot, part in zip(layout.shared, layout.split(vector), strict=True)}
    tensors |= {slot.name: buffer for slot, buffer in zip(layout.buffers, context.reference.buffers, strict=True)}
    return lambda *args, **kwargs: functional_call(context.model, tensors, args, kwargs)


def gradient(vector: Tensor, inputs: Tensor, labels: Tensor, context: CodecContext) -> Tensor:
    """Return the gradient of the cross-entropy on synthetic examples, at the flat parameters `vector`.

    The soft labels may be any real numbers, so that each example carries its own weight.
    """
    vector = vector if vector.requires_grad else vector.detach().requires_grad_()
    logits = model_at(vector, context)(inputs.to(context.layout.shared[0].dtype))
    loss = -(labels * logits.float().log_softmax(-1)).sum() / len(inputs)
    return torch.autograd.grad(loss, vector, create_graph=inputs.requires_grad)[0]


def _shape(context: CodecContext) -> SyntheticShape:
    if context.synthetic is None:
        raise UsageError("A task with continuous_inputs must define synthetic_shape.", code="missing-method")
    return context.synthetic
