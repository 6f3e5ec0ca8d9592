"""The site's end of the downlink."""

from torch import Tensor

from umbel.common.errors import UmbelError, WireError
from umbel.common.model.layout import Weights
from umbel.common.protocol.wire import Form, unseal
from umbel.tasks.context import ModelContext


class NeedsModel(UmbelError):
    """The patches didn't lead to the server's weights."""


class Receiver:
    """Turns a body into the global weights, and proves that they are the server's, bit for bit."""

    def __init__(self, context: ModelContext) -> None:
        self._context = context
        self._last: tuple[bytes, Weights] | None = None  # the sites of one process decode a round's model once

    def receive(self, body: bytes, digest: bytes, held: Tensor | None) -> Weights:
        if self._last and self._last[0] == digest:
            return self._last[1]
        context = self._context
        layout = self._context.layout
        form, reader = unseal(body, Form)
        if form is Form.CONTACT:
            raise WireError("it holds a QuAFL contact where a model belongs")
        reader.device = context.device
        buffers = layout.unpack_buffers(reader)
        if form is Form.WHOLE:
            vector = layout.unpack_vector(reader)
        else:
            vector = context.initial.vector if held is None else held
            for _ in range(reader.varint()):
                vector = context.patched(vector, reader.sized())
        reader.finish()
        weights = Weights(vector, buffers)
        if layout.digest(weights) != digest:
            raise NeedsModel() if form is Form.PATCHES else WireError("the model doesn't match its digest")
        self._last = digest, weights
        return weights
