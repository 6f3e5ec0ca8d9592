"""The bytes that cross between the server and a site. docs/formats.md describes them.

A model or an update travels without its tensors' names and shapes, since both ends build the same model.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Self, TypeVar

from zlib_ng.zlib_ng import crc32

from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.common.model.layout import DIGEST_BYTES, digest
from umbel.common.partial_sum import Summed
from umbel.common.wire.binary import Bytes, Reader, sized, varint

WIRE_VERSION = 2  # of instructions and replies
# The version of the frames that carry a model, and of the frame that a token is the digest of. Ledgers and stored
# states are named by tokens and by digests of such frames, so this can't follow the wire's version.
_FRAME_VERSION = 1
NO_TOKEN = bytes(DIGEST_BYTES)
MAX_METRICS = 4096
MAX_TEXT = 2000
STEPS = "steps"  # the metric in which a site tells its local steps, where the server can't work them out
OWN_METRICS = (STEPS, "lr", "cosine")  # Umbel's own in a reply to training; every other is a part of the loss
_MAGIC = b"U"
_INSTRUCTION = f"<I{DIGEST_BYTES}s{DIGEST_BYTES}s{DIGEST_BYTES}s"
_FLOAT32_MAX = 3.4e38


class Action(IntEnum):
    """What the server's instruction asks a site to do, such as train or evaluate. umbel/queries/ implements each.

    The numbers must never change: they are hashed into the ids under which privacy ledgers and site states are stored.
    """

    JOIN = 0
    TRAIN = 1  # or answer the user's own query, in a run that has one
    EVALUATE = 2
    NOTICE = 3
    ADAPT = 4
    ROUND_KEYS = 5  # this and the next two are the secure sum's protocol rounds, around the query that is masked
    AGREE = 6
    UNMASK = 7
    ASSESS = 8  # the final evaluation, which has intervals
    SURVEY = 9  # describe the site's table
    DELIVER = 10
    REJOIN = 11  # as JOIN, of a site that has refused this run, and whose file may have changed since
    POLL = 12  # say what the site demands of any run, before there is a plan
    TABLE_TOTALS = 13
    SCORE_SUMS = 14
    SCORE_SPREADS = 15
    LOSS = 16
    CHECK_TABLE = 17
    COMPARE_TABLE = 18
    COHORT_OUTLINE = 19
    COHORT_CUTS = 20
    COHORT_SUMS = 21
    SUBGROUP_SIZES = 22
    SUBGROUP_SCORES = 23
    PAIRED_SCORES = 24


SUM_STEPS = (Action.ROUND_KEYS, Action.AGREE, Action.UNMASK)
# What an instruction for one of those steps has in place of a model's digest, if the sum is over all the run's sites.
AMONG_ALL = b"\xff" * DIGEST_BYTES


class Status(IntEnum):
    """The outcome of an instruction, as the site's reply states it."""

    OK = 0
    NO_DATA = 1
    FAILED = 2  # this instruction went wrong; the next may not
    REFUSED = 3  # the site will take no part in this run
    NEEDS_MODEL = 4  # it doesn't hold the weights that the patches build on
    NEEDS_PLAN = 5  # it has lost the run's plan and must join again
    MISSED = 6  # its model is beyond the range of the lattice code


class Form(IntEnum):
    """How a message to a site carries the model: whole, as compressed changes, for QuAFL, or with extra data."""

    WHOLE = 0
    PATCHES = 1
    CONTACT = 2
    BROADCAST = 3
    LOW_RANK = 4  # whole, but with only the first components of each LoRA adapter


@dataclass(frozen=True)
class Instruction:
    """The server's request to one site, such as to train in a given round.

    It holds only digests of the run's settings and of the model. Those travel separately, so sites can share one copy.
    """

    action: Action
    plan: bytes  # digest of the plan
    round: int = 0
    model: bytes = NO_TOKEN  # digest of the weights that the body yields
    accepted: bytes = NO_TOKEN  # token of the site's last update that the server used

    @property
    def token(self) -> bytes:
        """A digest that identifies this instruction: a repeat has the same token, and anything else has another."""
        return digest([seal(self.action, [self._fields()])])

    def encode(self) -> bytes:
        return seal(self.action, [self._fields()], version=WIRE_VERSION)

    def _fields(self) -> bytes:
        return struct.pack(_INSTRUCTION, self.round, self.plan, self.model, self.accepted)

    @classmethod
    def decode(cls, raw: Bytes) -> Self:
        action, reader = unseal(raw, Action, version=WIRE_VERSION)
        number, plan, model, accepted = reader.unpack(_INSTRUCTION)
        reader.finish()
        return cls(action, plan, number, model, accepted)


@dataclass(frozen=True)
class Reply:
    """A site's message back to the server: a status, metrics, and a payload such as a model update or an error code."""

    status: Status = Status.OK
    examples: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    payload: Bytes = b""
    terms: bytes = b""  # what a site that adds the noise enforces
    summed: Summed | None = None  # in a simulation, in place of the update; it is never encoded

    @classmethod
    def problem(cls, status: Status, reason: str) -> Self:
        return cls(status, payload=reason[:MAX_TEXT].encode(errors="replace"))

    @classmethod
    def failed(cls, failure: Failure) -> Self:
        return cls(Status.FAILED, payload=failure.name.encode())

    @property
    def failure(self) -> Failure | None:
        """The kind of failure that the site reports in this reply, or None if it reports no known one."""
        if self.status is not Status.FAILED:
            return None
        return Failure.__members__.get(bytes(self.payload[:MAX_TEXT]).decode(errors="replace"))

    @property
    def reason(self) -> str:
        if self.failure:
            return self.failure.value
        return printable(bytes(self.payload[:MAX_TEXT]).decode(errors="replace"))

    def encode(self, *pieces: Bytes) -> bytes:
        """Serialise the reply. `pieces` are appended to its payload, so that a large one is copied only once."""
        metrics = [
            sized(name.encode()) + struct.pack("<f", value if abs(value) < _FLOAT32_MAX else math.nan)
            for name, value in self.metrics.items()
        ]
        # The lowest bit of the count says whether terms follow, so that the many replies without them spend no byte.
        head = [varint(self.examples), varint(2 * len(metrics) + bool(self.terms)), *metrics]
        if self.terms:
            head.append(sized(self.terms))
        return seal(self.status, [*head, self.payload, *pieces], version=WIRE_VERSION)

    @classmethod
    def decode(cls, raw: Bytes) -> Self:
        status, reader = unseal(raw, Status, version=WIRE_VERSION)
        examples = reader.varint()
        count, has_terms = divmod(reader.varint(), 2)
        if count > MAX_METRICS:
            raise WireError(f"it holds {count} metrics; the limit is {MAX_METRICS}")
        metrics = {read_name(reader): reader.unpack("<f")[0] for _ in range(count)}
        terms = bytes(reader.sized()) if has_terms else b""
        return cls(status, examples, metrics, reader.take(len(reader)), terms=terms)


K = TypeVar("K", bound=IntEnum)


def seal(kind: IntEnum, parts: Sequence[Bytes], *, version: int = _FRAME_VERSION) -> bytes:
    """Frame `parts` with the `version` and `kind` in front, and a CRC-32 behind."""
    parts = [_MAGIC + bytes([version, kind]), *parts]
    checksum = 0
    for part in parts:
        checksum = crc32(part, checksum)
    return b"".join([*parts, struct.pack("<I", checksum)])


def unseal(raw: Bytes, kinds: type[K], *, version: int = _FRAME_VERSION) -> tuple[K, Reader]:
    """Check an untrusted frame's version and checksum, and return its kind and a reader for its contents."""
    view = memoryview(raw)
    if len(view) < 7 or view[:1] != _MAGIC:
        raise WireError("it is not an Umbel message")
    if view[1] != version:
        raise WireError(
            f"it has wire version {view[1]} and its reader has version {version}; "
            "install the same Umbel at the site and at the coordinator"
        )
    if crc32(view[:-4]) != int.from_bytes(view[-4:], "little"):
        raise WireError("it is truncated or corrupt: its checksum is wrong")
    try:
        return kinds(view[2]), Reader(view[3:-4])
    except ValueError:
        raise WireError(f"its kind, {view[2]}, is unknown, so its reader needs a newer Umbel") from None


def has_other_version(raw: Bytes) -> bool:
    """Return whether an instruction or a reply is from an Umbel whose messages this one can't read."""
    return len(raw) > 1 and raw[:1] == _MAGIC and raw[1] != WIRE_VERSION


def kind_of(raw: Bytes) -> int | None:
    """Return an encoded message's type byte, without validating the message, or None if it is too short."""
    return raw[2] if len(raw) > 2 else None


def printable(text: str) -> str:
    """Make another party's text safe for a terminal and a log, by cutting it and blanking unprintable characters."""
    return "".join(character if character.isprintable() else " " for character in text[:MAX_TEXT])


def read_name(reader: Reader) -> str:
    raw = reader.sized()
    name = bytes(raw[:256]).decode(errors="replace")
    if not 0 < len(raw) < 256 or not name.isprintable():
        raise WireError("it holds a name that is empty, too long or unprintable")
    return name
