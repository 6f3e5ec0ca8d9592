"""The steps in which the server asks for the statistics of the sites' tables, before there is a model."""

from enum import IntEnum
from typing import NamedTuple, Self

from umbel.common.errors import WireError
from umbel.common.wire.binary import Reader, sized


class Step(IntEnum):
    """All but the first are those of a secure sum."""

    DESCRIBE = 0
    KIT = 1
    TOTALS = 2
    AGREE = 3
    UNMASK = 4


class Question(NamedTuple):
    """The body of an instruction in a survey. A site describes its whole table, so a server can't choose among rows."""

    plan: bytes
    step: Step
    rest: bytes = b""

    def encode(self) -> bytes:
        return sized(self.plan) + bytes([self.step]) + self.rest

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        reader = Reader(raw)
        plan = bytes(reader.sized())
        (step,) = reader.unpack("<B")
        if step not in list(Step):
            raise WireError(f"its step, {step}, is unknown, so its reader needs a newer Umbel")
        return cls(plan, Step(step), bytes(reader.take(len(reader))))
