"""Little-endian bytes: writing them, and reading untrusted ones."""

import math
import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.common.errors import WireError

Bytes = bytes | memoryview


def view_bytes(tensor: Tensor) -> memoryview:
    """Return the tensor's raw bytes, for any dtype. They are its own memory if it is contiguous and on the CPU."""
    if not tensor.numel():
        return memoryview(b"")
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).cpu().numpy().data


def to_bytes(tensor: Tensor) -> bytes:
    return bytes(view_bytes(tensor))


def from_bytes(raw: Bytes, dtype: torch.dtype) -> Tensor:
    if not len(raw):
        return torch.empty(0, dtype=dtype)
    return torch.from_numpy(np.frombuffer(raw, dtype=np.uint8).copy()).view(dtype)


def varint(number: int) -> bytes:
    """Encode `number` as LEB128, with seven bits in each byte."""
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def sized(raw: Bytes) -> bytes:
    """Return the bytes with their length in front, as `Reader.sized` reads them."""
    return varint(len(raw)) + raw


def all_finite(tensor: Tensor) -> bool:
    """Return whether every entry is finite, as `tensor.isfinite().all()` does, without a temporary tensor."""
    if math.isfinite(tensor.detach().sum()):  # which is quicker, and fails on finite entries only by overflow
        return True
    return all(math.isfinite(bound) for bound in torch.aminmax(tensor))


class Reader:
    """Reads an untrusted message field by field. It raises `WireError` sooner than read beyond the message's end."""

    def __init__(self, raw: Bytes, device: torch.device | None = None) -> None:
        self._rest = memoryview(raw)
        self.device = device or torch.device("cpu")

    def __len__(self) -> int:
        return len(self._rest)

    def take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise WireError(f"it is truncated: {size} more bytes are needed and {len(self._rest)} are left")
        taken = self._rest[:size]
        self._rest = self._rest[size:]
        return taken

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def varint(self) -> int:
        number = 0
        for shift in range(0, 63, 7):
            byte = self.take(1)[0]
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise WireError("it holds a number that is too long")

    def sized(self) -> memoryview:
        return self.take(self.varint())

    def tensor(self, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        # An upload from memory that isn't pinned has read it by the time that it returns, so nothing need wait.
        return self.host_tensor(count, dtype).to(self.device, non_blocking=True)

    def host_tensor(self, count: int, dtype: torch.dtype) -> Tensor:
        return from_bytes(self.take(count * dtype.itemsize), dtype)

    def finish(self) -> None:
        if self._rest:
            raise WireError(f"it is oversized: {len(self._rest)} bytes follow its end")
