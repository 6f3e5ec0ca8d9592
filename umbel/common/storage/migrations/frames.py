"""Instructions and replies of wire version 1 that were stored, to be sent or answered later."""

from umbel.common.wire.binary import varint
from umbel.common.wire.frames import WIRE_VERSION, Action, Status, seal, unseal


def upgrade_instruction(stored: bytes) -> bytes:
    """Return an encoded instruction in wire version 2, which has the same fields and so the same token."""
    if stored[1] != 1:
        return stored
    action, reader = unseal(stored, Action, version=1)
    return seal(action, [reader.take(len(reader))], version=WIRE_VERSION)


def upgrade_reply(stored: bytes) -> bytes:
    """Return an encoded reply in wire version 2, whose count of metrics also says whether terms follow."""
    if stored[1] != 1:
        return stored
    status, reader = unseal(stored, Status, version=1)
    examples = reader.varint()
    metrics = reader.varint()
    return seal(status, [varint(examples), varint(2 * metrics), reader.take(len(reader))], version=WIRE_VERSION)
