"""A safetensors file as pieces of the tensors' own memory.

The library's writers copy every tensor or refuse tied ones, and they report a full disk without its error number.
"""

import json
import struct
from collections.abc import Mapping
from functools import cache

import safetensors.torch
import torch
from torch import Tensor

from umbel.common.wire.binary import Bytes, view_bytes


def safetensors_pieces(values: Mapping[str, Tensor | bytes], metadata: Mapping[str, str]) -> list[Bytes]:
    """Return the header, and then each value's bytes. Plain bytes are stored as a vector of uint8."""
    header: dict[str, object] = {"__metadata__": metadata}
    pieces: list[Bytes] = []
    end = 0
    for name in sorted(values, key=lambda name: (-_dtype(values[name]).itemsize, name)):  # so that each is aligned
        value = values[name]
        pieces.append(value if isinstance(value, bytes) else view_bytes(value))
        shape = [len(value)] if isinstance(value, bytes) else list(value.shape)
        header[name] = {"dtype": _code(_dtype(value)), "shape": shape, "data_offsets": [end, end + len(pieces[-1])]}
        end += len(pieces[-1])
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [struct.pack("<Q", len(text)), text, *pieces]


def _dtype(value: Tensor | bytes) -> torch.dtype:
    return torch.uint8 if isinstance(value, bytes) else value.dtype


@cache
def _code(dtype: torch.dtype) -> str:
    """Ask the library for its name of a dtype."""
    ((_, described),) = safetensors.deserialize(safetensors.torch.save({"one": torch.empty(1, dtype=dtype)}))
    return described["dtype"]
