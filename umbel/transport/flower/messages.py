"""Umbel's frames inside Flower's records.

They travel as raw byte arrays: Flower's own arrays can't hold bfloat16, and each costs a transfer of its own.
"""

from collections.abc import Sequence

from flwr.app import Array, ArrayRecord, Message, RecordDict

from umbel.common.errors import WireError

_KEY = "umbel"


def as_array(frame: bytes) -> Array:
    return Array("uint8", (len(frame),), _KEY, frame)


def wrap(frames: Sequence[bytes | Array]) -> RecordDict:
    record = ArrayRecord()  # its constructor would build each array a second time
    for index, frame in enumerate(frames):
        record[str(index)] = frame if isinstance(frame, Array) else as_array(frame)
    return RecordDict({_KEY: record})


def unwrap(message: Message, count: int) -> list[bytes]:
    frames = frames_of(message)
    if len(frames) != count:
        raise WireError("it is not an Umbel message")
    return frames


def frames_of(message: Message) -> list[bytes]:
    """Return the frames in `message`, or an empty list if it is not an Umbel message."""
    record = message.content.get(_KEY) if message.has_content() else None
    return [array.data for _, array in sorted(record.items())] if isinstance(record, ArrayRecord) else []
