"""A patch that saves one copy when Flower receives a large array. It uses Flower's internals."""

import json
from typing import Any

from flwr.app import Array
from flwr.app.message.arraychunk import ArrayChunk
from flwr.supercore.inflatable.inflatable_object import get_object_body, get_object_children_ids_from_object_content

from umbel.transport.flower.patching import target

_inflate = Array.inflate


def join_chunks_once() -> None:
    """Patch Flower in this process to join a received array's chunks in one copy, where Flower would make two."""
    target(Array, "inflate", "object_content", "children")
    Array.inflate = staticmethod(_joined)  # type: ignore[method-assign]


def _joined(object_content: bytes, children: dict[str, Any] | None = None) -> Array:
    chunks = children or {}
    array = _inflate(object_content, dict.fromkeys(chunks, ArrayChunk(memoryview(b""))))  # runs Flower's checks only
    names = get_object_children_ids_from_object_content(object_content)
    order = json.loads(get_object_body(object_content, Array))["arraychunk_ids"]
    array.data = b"".join(chunks[names[place]].data for place in order)
    return array
