"""The site's end of the downlink, which turns an instruction's body into the global weights."""

from dataclasses import dataclass, field

from torch import Tensor

from umbel.common.errors import UmbelError, WireError
from umbel.common.model.layout import Weights
from umbel.common.model.nested import to_device
from umbel.common.model.transfers import moved
from umbel.common.wire.binary import Bytes, Reader
from umbel.common.wire.broadcast import Broadcast
from umbel.common.wire.frames import Form, unseal
from umbel.tasks.components import Components


class NeedsModel(UmbelError):
    """Raised when the downlink's compressed changes don't reproduce the server's weights, to ask for them whole."""


@dataclass(frozen=True)
class Received:
    """The global weights as a site has been sent them, with what the algorithm broadcasts beside them.

    Attributes:
        weights: The global weights.
        parts: The tensors that the algorithm's `broadcast` returned.
        epoch: The round in which the algorithm's state last started afresh.
    """

    weights: Weights
    parts: dict[str, Tensor] = field(default_factory=dict)
    epoch: int = 0


class Receiver:
    """Decodes the global weights that the server sends, and checks by their hash that they are exact.

    The server may send only compressed changes. In both methods `held` is the site's copy that those apply to, and
    `version` is the round after which the server had the weights. The sites of one process decode each message once.
    """

    def __init__(self, components: Components) -> None:
        self._components = components
        self._context = components.context
        self._last: tuple[bytes, Weights] | None = None
        self._last_with_parts: tuple[bytes, Received] | None = None

    def with_parts(self, body: Bytes, digest: bytes, held: Tensor | None, *, version: int) -> Received:
        """Decode the weights in an instruction's body, with the tensors that the algorithm broadcasts, if any."""
        algorithm = self._context.algorithm
        if not algorithm.broadcasts:
            return Received(self.weights(body, digest, held, version=version))
        if self._last_with_parts is None or self._last_with_parts[0] != digest:
            broadcast, inner = Broadcast.unwrap(body, digest)
            weights = self.weights(inner, broadcast.model, held, version=version)
            reader = Reader(broadcast.parts)
            parts = algorithm.read_parts("downlink", reader, weights.vector)
            reader.finish()
            self._last_with_parts = digest, Received(weights, parts, broadcast.epoch)
        return self._last_with_parts[1]

    def weights(self, body: Bytes, digest: bytes, held: Tensor | None, *, version: int) -> Weights:
        """Decode a body that holds only weights. In a run with no global model, return the initial weights."""
        context = self._context
        if not self._components.shares_model:
            return context.initial
        if self._last and self._last[0] == digest:
            return self._last[1]
        self._last = self._last_with_parts = None  # or the old weights would be held while the new are decoded
        form, reader = unseal(body, Form)
        if form not in (Form.WHOLE, Form.PATCHES, Form.LOW_RANK):
            raise WireError(f"it holds a {form.name.lower()} where a model belongs")
        portion = context.at_rank(reader.varint()) if form is Form.LOW_RANK else None
        layout = portion.layout if portion else context.layout
        buffers = layout.unpack_buffers(reader)
        if form is not Form.PATCHES:
            vector = layout.unpack_vector(reader)  # on the host, where the digest is checked
        else:
            vector = context.initial.vector if held is None else held
            for number in range(version - reader.varint() + 1, version + 1):
                vector = self._components.patched(vector, reader.sized(), number)
        reader.finish()
        weights = Weights(vector, buffers)
        if layout.digest(weights) != digest:
            raise NeedsModel() if form is Form.PATCHES else WireError("the model doesn't match its digest")
        vector = portion.put(vector) if portion else vector
        self._last = digest, Weights(to_device(vector, context.device), moved(buffers, context.device))
        return self._last[1]
