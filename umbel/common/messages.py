"""Umbel's frames inside Flower's records.

They travel as raw byte arrays: Flower's own arrays can't hold bfloat16, and each costs a transfer of its own.
"""

from collections.abc import Sequence

from flwr.app import Array, ArrayRecord, Message, RecordDict

from umbel.common.errors import WireError

_KEY = "umbel"


def wrap(frames: Sequence[bytes]) -> RecordDict:
    arrays = {str(index): Array("uint8", (len(frame),), _KEY, frame) for index, frame in enumerate(frames)}
    return RecordDict({_KEY: ArrayRecord(arrays)})


def unwrap(message: Message, count: int) -> list[bytes]:
    try:
        record = message.content.array_records[_KEY]
        return [record[str(index)].data for index in range(count)]
    except KeyError:
        raise WireError("it is not an Umbel message") from None
