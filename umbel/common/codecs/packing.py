"""Bit packing and gap coding, vectorised on the tensor's own device."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from umbel.common.errors import WireError
from umbel.common.protocol.binary import Reader, sized, to_bytes


def pack(values: Tensor, bits: int) -> bytes:
    """Pack unsigned integers below 2**bits into bytes, at `bits` each.

    A value is cut into fields of 8, 4, 2 and 1 bits, which divide a byte, and each field is packed as a plane of its
    own. Every step is then a shift and an OR over long, contiguous rows.
    """
    planes = []
    for shift, width in _fields(bits):
        field = values.to(torch.uint8) if width == bits else ((values >> shift) & (2**width - 1)).to(torch.uint8)
        per_byte = 8 // width
        if padding := -len(field) % per_byte:
            field = pad(field, (0, padding))
        rows = field.view(per_byte, len(field) // per_byte)
        plane = rows[0]
        for index in range(1, per_byte):
            plane = plane | (rows[index] << index * width)
        planes.append(plane)
    return b"".join(map(to_bytes, planes))


def unpack(reader: Reader, count: int, bits: int) -> Tensor:
    """Read `count` values that `pack` wrote, as uint8 where they fit."""
    dtype = torch.uint8 if bits <= 8 else torch.int32 if bits < 32 else torch.int64
    values = torch.zeros(count if bits == 0 else 0, dtype=dtype, device=reader.device)
    for shift, width in _fields(bits):
        plane = reader.tensor(-(-count * width // 8), torch.uint8)
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=reader.device)
        field = (plane >> shifts[:, None]).bitwise_and_(2**width - 1).view(-1)[:count].to(dtype)
        values = field if shift == 0 else values.bitwise_or_(field.bitwise_left_shift_(shift))
    return values


def pack_positions(positions: Tensor, size: int) -> bytes:
    """Encode ascending positions below `size` as a Golomb-Rice code of their gaps.

    The low bits of all the gaps come first, then all the unary parts, so that neither end needs a loop.
    """
    bits = _rice_bits(len(positions), size)
    gaps = positions.diff(prepend=positions.new_full((1,), -1)) - 1
    stops = ((gaps >> bits) + 1).cumsum(0) - 1
    unary = torch.zeros((int(stops[-1]) // 8 + 1) * 8, dtype=torch.uint8, device=positions.device)
    unary[stops] = 1
    return pack(gaps & (2**bits - 1), bits) + sized(pack(unary, 1))


def unpack_positions(reader: Reader, count: int, size: int) -> Tensor:
    bits = _rice_bits(count, size)
    low = unpack(reader, count, bits)
    length = reader.varint()
    if length > (count + (size >> bits)) // 8 + 1:
        raise WireError("its positions take more room than any valid ones could")
    stops = unpack(reader, length * 8, 1).nonzero().view(-1)
    if len(stops) != count:
        raise WireError(f"it holds {len(stops)} positions where {count} belong")
    gaps = ((stops.diff(prepend=stops.new_full((1,), -1)) - 1) << bits) + low
    positions = (gaps + 1).cumsum(0) - 1
    if positions[-1] >= size:
        raise WireError("it holds a position beyond the model's end")
    return positions


def _fields(bits: int) -> list[tuple[int, int]]:
    widths = [8] * (bits // 8) + [width for width in (4, 2, 1) if bits % 8 & width]
    return [(sum(widths[:index]), width) for index, width in enumerate(widths)]


def _rice_bits(count: int, size: int) -> int:
    # A little under the best choice for even scatter: an update's large entries come in clusters.
    return max(0, math.floor(math.log2(size / count * math.log(2))))
