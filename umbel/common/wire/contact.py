"""The message in which the server sends a site its model under QuAFL, an asynchronous training method."""

import struct
from dataclasses import dataclass
from typing import Self

from umbel.common.errors import WireError
from umbel.common.wire.binary import Bytes
from umbel.common.wire.frames import Form, seal, unseal

_HEADER = "<Bdf"


@dataclass(frozen=True, kw_only=True)
class Contact:
    """What the server sends a site under QuAFL: its model, and how the site is to mix that with its own."""

    attempt: int  # how often lattice decoding has failed in this exchange, which picks the code for both directions
    share: float  # the weight of the server's model in the site's next model
    damping: float  # the factor on the site's progress
    model: Bytes  # the buffers, then the codec's message

    def encode(self) -> bytes:
        return seal(Form.CONTACT, [struct.pack(_HEADER, self.attempt, self.share, self.damping), self.model])

    @classmethod
    def decode(cls, raw: Bytes) -> Self:
        form, reader = unseal(raw, Form)
        attempt, share, damping = reader.unpack(_HEADER)
        if form is not Form.CONTACT or not (0 < share <= 1 and 0 < damping <= 1):
            raise WireError("it is not a valid contact")
        return cls(attempt=attempt, share=share, damping=damping, model=reader.take(len(reader)))
