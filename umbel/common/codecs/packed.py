"""The base of the codecs whose messages hold positions, floats and small integers, in that order."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from umbel.common.codecs.base import GPU_BLOCK, Codec, CodecContext, RoundTrips
from umbel.common.codecs.packing import (
    pack,
    pack_positions,
    packed_size,
    positions_sizes,
    unary_zeros,
    unpack,
    unpack_positions,
)
from umbel.common.model.layout import Layout
from umbel.common.wire.binary import Reader, from_bytes, to_bytes

_CPU_BLOCK = 1 << 20  # entries of a matrix that a CPU works on at a time, so that they stay in its cache
_ABSENT = torch.empty(1, 0, dtype=torch.uint8)


class Counts(NamedTuple):
    """How many numbers of each kind a message holds, and the bits that each level takes."""

    floats: int
    positions: int = 0
    levels: int = 0
    bits: int = 1


class Messages(NamedTuple):
    """The contents of one or more messages before they are packed. Each tensor has a row for each message."""

    floats: Tensor  # float32. They may be on the CPU while the update isn't, since some codecs need them there.
    positions: Tensor = _ABSENT  # in the update, ascending
    levels: Tensor = _ABSENT  # unsigned integers


class PackedCodec(Codec):
    """A codec that works on tensors alone, and leaves it to this class to pack them or only to count their bytes.

    Real messages and a simulation's `round_trips` thus run the same arithmetic. In `compress` and `expand`, a row's
    result must not depend on the other rows, even in its last bit.
    """

    @abstractmethod
    def counts(self, layout: Layout) -> Counts:
        """Return how many numbers of each kind every message holds."""

    @abstractmethod
    def compress(self, updates: Tensor, contexts: Sequence[CodecContext]) -> Messages:
        """Return the contents of the message for each row of `updates`."""

    @abstractmethod
    def expand(self, messages: Messages, layout: Layout, out: Tensor) -> None:
        """Write the update that each message stands for into a row of `out`, an uninitialised float32 matrix."""

    def encode(self, update: Tensor, context: CodecContext) -> bytes:
        counts = self.counts(context.layout)
        floats, positions, levels = self.compress(update[None], [context])
        code = pack_positions(positions[0], context.layout.size) if counts.positions else b""
        return code + to_bytes(floats) + (pack(levels[0], counts.bits) if counts.levels else b"")

    def read(self, reader: Reader, context: CodecContext) -> Tensor:
        layout = context.layout
        counts = self.counts(layout)
        positions = unpack_positions(reader, counts.positions, layout.size)[None] if counts.positions else _ABSENT
        floats = from_bytes(reader.take(4 * counts.floats), torch.float32)[None]
        levels = unpack(reader, counts.levels, counts.bits)[None] if counts.levels else _ABSENT
        update = torch.empty(layout.size, dtype=torch.float32, device=reader.device)
        self.expand(Messages(floats, positions, levels), layout, update[None])
        return update

    def round_trips(self, updates: Tensor, contexts: Sequence[CodecContext]) -> RoundTrips:
        layout = contexts[0].layout
        counts = self.counts(layout)
        decoded = updates.new_empty(updates.shape, dtype=torch.float32)
        height = max(1, (_CPU_BLOCK if updates.is_cpu else GPU_BLOCK) // layout.size)
        zeros = []
        for start in range(0, len(updates), height):
            rows = slice(start, start + height)
            messages = self.compress(updates[rows], contexts[rows])
            self.expand(messages, layout, decoded[rows])
            if counts.positions:
                zeros.append(unary_zeros(messages.positions, layout.size))
        varying = positions_sizes(torch.cat(zeros), counts.positions, layout.size) if zeros else [0] * len(updates)
        fixed = 4 * counts.floats + packed_size(counts.levels, counts.bits)
        return RoundTrips(decoded.to(layout.dtype), [fixed + size for size in varying])
