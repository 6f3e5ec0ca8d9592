"""What an algorithm, or a secure sum, sends to the sites beside the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from umbel.common.errors import WireError
from umbel.common.model.layout import DIGEST_BYTES, digest
from umbel.common.wire.binary import Bytes, sized, varint
from umbel.common.wire.frames import Form, seal, unseal


@dataclass(frozen=True, kw_only=True)
class Broadcast:
    """An envelope that carries extra data to a site around an instruction's body. Envelopes can be nested.

    Attributes:
        model: The digest of the body inside, which is usually that of the weights.
        epoch: The round in which the algorithm's state was last reset, or the number of a secure sum's attempt.
        parts: The extra data, such as an algorithm's tensors or a secure sum's round keys.
    """

    model: bytes
    epoch: int
    parts: bytes

    @cached_property
    def digest(self) -> bytes:
        """The digest that an instruction carries in place of the model's, so that its token covers the parts too."""
        return digest([self.model, varint(self.epoch), self.parts])

    def wrap(self, body: bytes) -> bytes:
        return seal(Form.BROADCAST, [self.model, varint(self.epoch), sized(self.parts), body])

    @classmethod
    def unwrap(cls, raw: Bytes, expected: bytes) -> tuple[Self, Bytes]:
        """Return the envelope and the body in it. `expected` is the digest that the instruction names."""
        form, reader = unseal(raw, Form)
        if form is not Form.BROADCAST:
            raise WireError("it lacks the parts that go beside the model")
        broadcast = cls(model=bytes(reader.take(DIGEST_BYTES)), epoch=reader.varint(), parts=bytes(reader.sized()))
        if broadcast.digest != expected:
            raise WireError("the parts beside the model don't match their digest")
        return broadcast, reader.take(len(reader))
