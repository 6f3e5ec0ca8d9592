"""Packing small integers into bits, and coding sorted positions. NumPy does these small steps faster than torch."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from umbel.common.errors import WireError
from umbel.common.wire.binary import Reader, sized, varint

Integers = NDArray[np.integer[Any]]


def pack(values: Tensor, bits: int) -> bytes:
    """Pack unsigned integers below 2**bits into bytes, at `bits` each.

    A value is cut into fields of 8, 4, 2 and 1 bits, which divide a byte, and each field is packed as a plane of its
    own. Every step is then a shift and an OR over long, contiguous rows.
    """
    return pack_array(values.cpu().numpy(), bits)


def packed_size(count: int, bits: int) -> int:
    """Return the number of bytes that `pack` makes of `count` integers."""
    return sum(_plane_size(count, width) for _, width in _fields(bits))


def unpack(reader: Reader, count: int, bits: int) -> Tensor:
    """Read `count` integers of `bits` bits each that `pack` wrote. Up to 8 bits, the result is uint8."""
    return torch.from_numpy(unpack_array(reader, count, bits)).to(reader.device)


def pack_positions(positions: Tensor, size: int) -> bytes:
    """Encode ascending positions below `size` as a Golomb-Rice code of their gaps.

    The low bits of all the gaps come first, then all the unary parts, so that neither end needs a loop.
    """
    bits = _rice_bits(len(positions), size)
    gaps = _gaps(positions.cpu().numpy())
    stops = ((gaps >> bits) + 1).cumsum() - 1
    unary = np.zeros((stops[-1] // 8 + 1) * 8, np.uint8)
    unary[stops] = 1
    return pack_array(gaps & (2**bits - 1), bits) + sized(pack_array(unary, 1))


def unary_zeros(positions: Tensor, size: int) -> Tensor:
    """Return how many zero bits the unary part of each row's code has. Nothing else in the code's length varies."""
    gaps = positions.diff(prepend=positions.new_full((len(positions), 1), -1)).sub_(1)
    return gaps.bitwise_right_shift_(_rice_bits(positions.shape[1], size)).sum(1)


def positions_sizes(zeros: Tensor, count: int, size: int) -> list[int]:
    """Return the number of bytes that `pack_positions` makes of each row of `count` positions, from `unary_zeros`."""
    low = packed_size(count, _rice_bits(count, size))
    unary = [_plane_size(count + each, 1) for each in zeros.tolist()]
    return [low + len(varint(length)) + length for length in unary]


def unpack_positions(reader: Reader, count: int, size: int) -> Tensor:
    """Read `count` positions below `size` that `pack_positions` wrote. Raise `WireError` if they are not valid."""
    bits = _rice_bits(count, size)
    low = unpack_array(reader, count, bits)
    length = reader.varint()
    if length > (count + (size >> bits)) // 8 + 1:
        raise WireError("its positions take more room than any valid ones could")
    stops = np.flatnonzero(unpack_array(reader, length * 8, 1).view(bool))
    if len(stops) != count:
        raise WireError(f"it holds {len(stops)} positions where {count} belong")
    positions = ((_gaps(stops) << bits) + low + 1).cumsum() - 1
    if positions[-1] >= size:
        raise WireError("it holds a position beyond the model's end", code="position-out-of-range")
    return torch.from_numpy(positions).to(reader.device)


def pack_array(values: Integers, bits: int) -> bytes:
    planes = []
    for shift, width in _fields(bits):
        field = values if width == bits else (values >> shift) & (2**width - 1)
        field = field.astype(np.uint8, copy=False)
        per_byte = 8 // width
        if padding := -len(field) % per_byte:
            field = np.concatenate([field, np.zeros(padding, np.uint8)])
        rows = field.reshape(per_byte, len(field) // per_byte)
        plane = rows[0]
        for index in range(1, per_byte):
            plane = plane | rows[index] * (1 << index * width)  # NumPy multiplies bytes faster than it shifts them
        planes.append(plane.tobytes())
    return b"".join(planes)


def unpack_array(reader: Reader, count: int, bits: int) -> Integers:
    dtype = np.uint8 if bits <= 8 else np.int32 if bits < 32 else np.int64
    values: Integers = np.zeros(count if bits == 0 else 0, dtype)
    for shift, width in _fields(bits):
        plane = np.frombuffer(reader.take(_plane_size(count, width)), np.uint8)
        if width < 8:
            plane = (plane >> np.arange(0, 8, width, dtype=np.uint8)[:, None]).reshape(-1) & (2**width - 1)
        field: Integers = plane[:count].astype(dtype)
        values = field if shift == 0 else values | field << shift
    return values


def _gaps(ascending: Integers) -> Integers:
    """Return the number of integers that are skipped before each ascending position: [2, 3, 7] gives [2, 0, 3]."""
    gaps = ascending.copy()
    gaps[1:] -= ascending[:-1] + 1
    return gaps


def _fields(bits: int) -> list[tuple[int, int]]:
    """Cut an integer of `bits` bits into fields of 8, 4, 2 and 1 bits, and return each field's shift and width."""
    widths = [8] * (bits // 8) + [width for width in (4, 2, 1) if bits % 8 & width]
    return [(sum(widths[:index]), width) for index, width in enumerate(widths)]


def _plane_size(count: int, width: int) -> int:
    return -(-count * width // 8)


def _rice_bits(count: int, size: int) -> int:
    # A little under the best choice for even scatter: an update's large entries come in clusters.
    return max(0, math.floor(math.log2(size / count * math.log(2))))
