"""Packing Umbel's byte strings, called frames, into the content of a Flower message, and unpacking them.

An instruction has two frames, its header and its body, and a reply has one. Tensors travel inside frames and not as one
Flower array each, because Flower's arrays can't hold bfloat16 and each array costs a transfer of its own.
"""

from collections.abc import Sequence

from flwr.app import Array, ArrayRecord, Message, RecordDict

from umbel.common.errors import WireError

_KEY = "umbel"


def as_array(frame: bytes) -> Array:
    """Return a Flower array of bytes that holds `frame` without copying it."""
    return Array("uint8", (len(frame),), _KEY, frame)


def wrap(frames: Sequence[bytes | Array]) -> RecordDict:
    """Return the content of a Flower message that carries these frames, in order."""
    record = ArrayRecord()  # filled afterwards, because the constructor would build each array a second time
    for index, frame in enumerate(frames):
        record[str(index)] = frame if isinstance(frame, Array) else as_array(frame)
    return RecordDict({_KEY: record})


def unwrap(message: Message, count: int) -> list[bytes]:
    """Return the frames in a Flower message, or raise `WireError` unless there are exactly `count` of them."""
    frames = frames_of(message)
    if len(frames) != count:
        raise WireError("it is not an Umbel message", code="not-an-umbel-message")
    return frames


def frames_of(message: Message) -> list[bytes]:
    """Return the frames in a Flower message, or an empty list if Umbel didn't write the message."""
    record = message.content.get(_KEY) if message.has_content() else None
    return [array.data for _, array in sorted(record.items())] if isinstance(record, ArrayRecord) else []
