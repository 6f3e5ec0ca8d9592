"""The site's end of the downlink."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from umbel.common.codecs.linear import RoundMap
from umbel.common.errors import UmbelError, WireError
from umbel.common.model.layout import Weights
from umbel.common.wire.binary import Bytes, Reader
from umbel.common.wire.broadcast import Broadcast
from umbel.common.wire.frames import Form, Instruction, unseal
from umbel.privacy.secure_sum.numbers import Format
from umbel.privacy.secure_sum.participant import InputRequest
from umbel.tasks.context import ModelContext


class NeedsModel(UmbelError):
    """The patches didn't lead to the server's weights."""


class Summed(NamedTuple):
    """How a round's update goes into a secure sum."""

    mapping: RoundMap
    format: Format
    masking: InputRequest


@dataclass(frozen=True)
class Received:
    """All that a site is sent for a round's training."""

    round: int
    weights: Weights
    parts: dict[str, Tensor] = field(default_factory=dict)
    epoch: int = 0
    summed: Summed | None = None


class Receiver:
    """Turns a body into the global weights, and proves that they are the server's, bit for bit."""

    def __init__(self, context: ModelContext) -> None:
        self._context = context
        # The sites of one process decode a round's model and parts once.
        self._last: tuple[bytes, Weights] | None = None
        self._last_round: tuple[tuple[int, bytes], Received] | None = None

    def for_training(self, instruction: Instruction, body: Bytes, held: Tensor | None) -> Received:
        """Return the weights and the algorithm's parts. `held` is the vector that any patches build on."""
        algorithm = self._context.algorithm
        number = instruction.round
        if not algorithm.broadcasts:
            return Received(number, self.receive(body, instruction.model, held, version=number - 1))
        if self._last_round is None or self._last_round[0] != (number, instruction.model):
            broadcast, inner = Broadcast.unwrap(body, instruction.model)
            weights = self.receive(inner, broadcast.model, held, version=number - 1)
            reader = Reader(broadcast.parts)
            parts = algorithm.read_parts("downlink", reader, weights.vector)
            reader.finish()
            self._last_round = (number, instruction.model), Received(number, weights, parts, broadcast.epoch)
        return self._last_round[1]

    def receive(self, body: Bytes, digest: bytes, held: Tensor | None, *, version: int) -> Weights:
        """Return the model as it was after round `version`."""
        if self._last and self._last[0] == digest:
            return self._last[1]
        self._last = self._last_round = None  # or the old weights would be held while the new are decoded
        context = self._context
        layout = context.layout
        form, reader = unseal(body, Form)
        if form not in (Form.WHOLE, Form.PATCHES):
            raise WireError(f"it holds a {form.name.lower()} where a model belongs")
        reader.device = context.device
        buffers = layout.unpack_buffers(reader)
        if form is Form.WHOLE:
            vector = layout.unpack_vector(reader)
        else:
            vector = context.initial.vector if held is None else held
            for number in range(version - reader.varint() + 1, version + 1):
                vector = context.patched(vector, reader.sized(), number)
        reader.finish()
        weights = Weights(vector, buffers)
        if layout.digest(weights) != digest:
            raise NeedsModel() if form is Form.PATCHES else WireError("the model doesn't match its digest")
        self._last = digest, weights
        return weights
