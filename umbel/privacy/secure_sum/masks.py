"""Vectors of integers modulo a power of two: adding pseudorandom masks to them, and packing them into bytes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from umbel.common.codecs.packing import pack_array, unpack_array
from umbel.common.wire.binary import Bytes, Reader

Int64 = NDArray[np.int64]

_CHUNK_BYTES = 1 << 17  # a mask is generated in chunks that fit the processor's cache
_ZEROS = memoryview(bytes(_CHUNK_BYTES))


class Block(NamedTuple):
    """The layout of one part of a masked vector: `size` integers, each modulo 2**bits."""

    size: int
    bits: int

    @property
    def word(self) -> np.dtype[Any]:
        """The narrowest unsigned dtype that holds `bits` bits. Overflow in that dtype leaves the residues right."""
        return np.dtype(f"<u{next(width for width in (1, 2, 4, 8) if 8 * width >= self.bits)}")

    @property
    def spare_bits(self) -> int:
        return 8 * self.word.itemsize - self.bits


class Residues:
    """A vector of modular integers, in blocks of different widths: one site's input, or a sum of inputs."""

    def __init__(self, blocks: Sequence[Block], values: Iterable[NDArray[Any]] | None = None) -> None:
        """Copy `values`, which has an array of integers for each block. Without `values`, start from zeros."""
        self._blocks = blocks
        if values is None:
            self._words = [np.zeros(block.size, block.word) for block in blocks]
        else:
            self._words = [each.astype(block.word) for block, each in zip(blocks, values, strict=True)]

    @classmethod
    def unpack(cls, blocks: Sequence[Block], raw: Bytes) -> Self:
        reader = Reader(raw)
        values = [
            unpack_array(reader, block.size, block.bits)
            if block.spare_bits
            else np.frombuffer(reader.take(block.size * block.word.itemsize), block.word)
            for block in blocks
        ]
        reader.finish()
        return cls(blocks, values)

    def pack(self) -> bytes:
        return b"".join(
            pack_array(words & (2**block.bits - 1), block.bits) if block.spare_bits else words.data
            for block, words in zip(self._blocks, self._words, strict=True)
        )

    def add(self, other: "Residues") -> None:
        for words, more in zip(self._words, other._words, strict=True):
            words += more

    def mask(self, key: bytes, *, subtract: bool = False) -> None:
        """Add a mask in place, or subtract it. The mask is the AES-256-CTR stream of `key`, so each needs a new key."""
        stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        buffer = bytearray(_CHUNK_BYTES + 16)
        operation = np.subtract if subtract else np.add
        for words in self._words:
            count = _CHUNK_BYTES // words.itemsize
            for start in range(0, len(words), count):
                part = words[start : start + count]
                stream.update_into(_ZEROS[: part.nbytes], buffer)
                operation(part, np.frombuffer(buffer, words.dtype, len(part)), out=part)

    def signed(self) -> list[Int64]:
        """Return each block as signed integers, in the range from -2**(bits - 1) to 2**(bits - 1) - 1."""
        return [
            ((words << block.spare_bits).view(f"<i{words.itemsize}") >> block.spare_bits).astype(np.int64)
            for block, words in zip(self._blocks, self._words, strict=True)
        ]
