"""Upgrading instructions and replies that were stored in wire version 1, to be sent or answered later."""

from umbel.common.wire.binary import varint
from umbel.common.wire.frames import WIRE_VERSION, Action, Status, seal, unseal


def upgrade_instruction(stored: bytes) -> bytes:
    """Convert a stored instruction from the server to wire version 2. Its fields, and so its id, stay the same."""
    if stored[1] != 1:
        return stored
    action, reader = unseal(stored, Action, version=1)
    return seal(action, [reader.take(len(reader))], version=WIRE_VERSION)


def upgrade_reply(stored: bytes) -> bytes:
    """Convert a site's stored reply to the server from wire version 1 to version 2.

    Version 2 stores twice the number of metrics, so that the lowest bit can flag an optional field that follows.
    """
    if stored[1] != 1:
        return stored
    status, reader = unseal(stored, Status, version=1)
    examples = reader.varint()
    metrics = reader.varint()
    return seal(status, [varint(examples), varint(2 * metrics), reader.take(len(reader))], version=WIRE_VERSION)
