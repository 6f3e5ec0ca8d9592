"""Saved state: a tree of tensors, bytes and JSON values in one versioned safetensors file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.common.storage.pieces import safetensors_pieces
from umbel.common.wire.binary import Bytes, to_bytes, view_bytes

State = dict[str, Any]


def save_state(path: Path, state: Mapping[str, Any], *, version: int, mode: int = 0o666) -> None:
    tensors: dict[str, Tensor | bytes] = {}

    def store(value: Tensor | bytes) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = value if isinstance(value, bytes) else value.detach().cpu()
        return {"$bytes" if isinstance(value, bytes) else "$tensor": key}

    tree = json.dumps(state, default=store)
    metadata = {"format": str(version), "tree": tree, "crc32": _checksum(tree, tensors)}
    write_atomic(path, safetensors_pieces(tensors, metadata), mode=mode)


def load_state(path: Path, *, version: int) -> State:
    """Read what `save_state` wrote. `version` is the newest format that the caller understands."""

    def fetch(node: dict[str, Any]) -> Any:
        match node:
            case {"$tensor": str(key)}:
                return tensors[key]
            case {"$bytes": str(key)}:
                return to_bytes(tensors[key])
        return node

    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (it isn't iterable)
        if int(metadata["format"]) > version:
            raise UsageError(f"{path} has format {metadata['format']}, from a newer Umbel. Upgrade Umbel to open it.")
        if metadata["crc32"] != _checksum(metadata["tree"], tensors):
            raise ValueError("its checksum is wrong")
        return json.loads(metadata["tree"], object_hook=fetch)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it from a copy.") from None


def dump_tensors(state_dict: Mapping[str, Any], **metadata: str) -> list[Bytes]:
    """Serialise the tensors of `state_dict` as the pieces of a plain safetensors file. Write them before any changes.

    A tied tensor is stored under each of its names, so `load_state_dict` takes the result as it is.
    """
    tensors = {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}
    return safetensors_pieces(tensors, {"format": "pt", **metadata})


def _checksum(tree: str, tensors: Mapping[str, Tensor | bytes]) -> str:
    checksum = crc32(tree.encode())
    for _, value in sorted(tensors.items()):
        checksum = crc32(value if isinstance(value, bytes) else view_bytes(value), checksum)
    return str(checksum)
