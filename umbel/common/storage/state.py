"""Saved state: a tree of tensors, bytes and JSON values in one versioned safetensors file."""

import json
import struct
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.common.wire.binary import Bytes, to_bytes, view_bytes

State = dict[str, Any]


def save_state(path: Path, state: Mapping[str, Any], *, version: int, mode: int = 0o666) -> None:
    """Write a tree of tensors, bytes and JSON values atomically, with a checksum and the format's `version`."""
    tensors: dict[str, Tensor | bytes] = {}

    def store(value: Tensor | bytes) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = value if isinstance(value, bytes) else value.detach().cpu()
        return {"$bytes" if isinstance(value, bytes) else "$tensor": key}

    tree = json.dumps(state, default=store)
    metadata = {"format": str(version), "tree": tree, "crc32": _checksum(tree, tensors)}
    write_atomic(path, _safetensors_pieces(tensors, metadata), mode=mode)


def load_state(path: Path, *, version: int) -> State:
    """Read a tree that `save_state` wrote. Refuse a damaged file, or one whose format is newer than `version`."""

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
            raise UsageError(
                f"{path} has format {metadata['format']}, from a newer Umbel. Upgrade Umbel to open it.",
                code="newer-format",
            )
        if metadata["crc32"] != _checksum(metadata["tree"], tensors):
            raise ValueError("its checksum is wrong")
        return json.loads(metadata["tree"], object_hook=fetch)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it from a copy.", code="damaged-file") from None


def dump_tensors(state_dict: Mapping[str, Any], **metadata: str) -> list[Bytes]:
    """Return the tensors of `state_dict` as the chunks of a plain safetensors file, for `write_atomic`.

    The chunks share memory with the tensors, so write them before any tensor changes. A tied tensor is stored under
    each of its names, so `load_state_dict` takes the file's contents as they are.
    """
    tensors = {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}
    return _safetensors_pieces(tensors, {"format": "pt", **metadata})


def _checksum(tree: str, tensors: Mapping[str, Tensor | bytes]) -> str:
    checksum = crc32(tree.encode())
    for _, value in sorted(tensors.items()):
        checksum = crc32(value if isinstance(value, bytes) else view_bytes(value), checksum)
    return str(checksum)


def _safetensors_pieces(values: Mapping[str, Tensor | bytes], metadata: Mapping[str, str]) -> list[Bytes]:
    """Return a safetensors file as chunks: the header, and then each value's own memory. Bytes are stored as uint8.

    The library's writers copy every tensor or refuse tied ones, and they report a full disk without its error number.
    """
    header: dict[str, object] = {"__metadata__": metadata}
    pieces: list[Bytes] = []
    end = 0
    for name in sorted(values, key=lambda name: (-_dtype(values[name]).itemsize, name)):  # so that each is aligned
        value = values[name]
        pieces.append(value if isinstance(value, bytes) else view_bytes(value))
        shape = [len(value)] if isinstance(value, bytes) else list(value.shape)
        header[name] = {
            "dtype": _dtype_name(_dtype(value)),
            "shape": shape,
            "data_offsets": [end, end + len(pieces[-1])],
        }
        end += len(pieces[-1])
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [struct.pack("<Q", len(text)), text, *pieces]


def _dtype(value: Tensor | bytes) -> torch.dtype:
    return torch.uint8 if isinstance(value, bytes) else value.dtype


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    """Return the name that safetensors headers give a dtype, such as "F32"."""
    ((_, described),) = safetensors.deserialize(safetensors.torch.save({"one": torch.empty(1, dtype=dtype)}))
    return described["dtype"]
