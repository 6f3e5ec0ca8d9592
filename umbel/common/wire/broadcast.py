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
    """An envelope around a message from the server to a site, which adds data to the model. Envelopes can be nested.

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
        """A hash of the enclosed model's digest and the extra data, so that an instruction's id depends on both."""
        return digest([self.model, varint(self.epoch), self.parts])

    def wrap(self, body: bytes) -> bytes:
        return seal(Form.BROADCAST, [self.model, varint(self.epoch), sized(self.parts), body])

    @classmethod
    def unwrap(cls, raw: Bytes, expected: bytes) -> tuple[Self, Bytes]:
        """Parse bytes into the envelope and the message in it. Raise `WireError` if its digest isn't `expected`."""
        form, reader = unseal(raw, Form)
        if form is not Form.BROADCAST:
            raise WireError("it lacks the parts that go beside the model")
        broadcast = cls(model=bytes(reader.take(DIGEST_BYTES)), epoch=reader.varint(), parts=bytes(reader.sized()))
        if broadcast.digest != expected:
            raise WireError("the parts beside the model don't match their digest")
        return broadcast, reader.take(len(reader))
