"""Receiving a large array with one copy fewer. These are names outside Flower's public API, tested on flwr 1.39."""

import json
from typing import Any

from flwr.app import Array
from flwr.app.message.arraychunk import ArrayChunk
from flwr.supercore.inflatable.inflatable_object import get_object_body, get_object_children_ids_from_object_content

_inflate = Array.inflate


def join_chunks_once() -> None:
    """Change how this process builds an array from its chunks. Flower gathers them, and then copies the whole."""
    Array.inflate = staticmethod(_joined)  # type: ignore[method-assign]


def _joined(object_content: bytes, children: dict[str, Any] | None = None) -> Array:
    chunks = children or {}
    array = _inflate(object_content, dict.fromkeys(chunks, ArrayChunk(memoryview(b""))))  # which makes Flower's checks
    names = get_object_children_ids_from_object_content(object_content)
    order = json.loads(get_object_body(object_content, Array))["arraychunk_ids"]
    array.data = b"".join(chunks[names[place]].data for place in order)
    return array
