"""Upgrading instructions and replies that were stored in wire version 1, to be sent or answered later."""

from umbel.common.wire.binary import varint
from umbel.common.wire.frames import WIRE_VERSION, Action, Status, seal, unseal


def upgrade_instruction(stored: bytes) -> bytes:
    """Return an encoded instruction in wire version 2. The fields stay, so the token that identifies it stays too."""
    if stored[1] != 1:
        return stored
    action, reader = unseal(stored, Action, version=1)
    return seal(action, [reader.take(len(reader))], version=WIRE_VERSION)


def upgrade_reply(stored: bytes) -> bytes:
    """Return an encoded reply in wire version 2.

    Version 2 doubles the count of metrics, and uses the lowest bit to say whether the site's enforced policy follows.
    """
    if stored[1] != 1:
        return stored
    status, reader = unseal(stored, Status, version=1)
    examples = reader.varint()
    metrics = reader.varint()
    return seal(status, [varint(examples), varint(2 * metrics), reader.take(len(reader))], version=WIRE_VERSION)
