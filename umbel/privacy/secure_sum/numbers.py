"""Fixed-point encoding: from a site's real numbers to the integers of a masked sum, and back.

A sum has two blocks. The first holds the update, with a step and a bit width that the server picks for the round. Only
the sum has to fit in that width, not each site's input. The second, wide block has 64 bits and a fixed step. It holds a
checksum, which shows whether the first block overflowed (wrapped), and then all the other numbers.
"""

import secrets
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from umbel.common.seeding import derive_key
from umbel.common.wire.binary import all_finite
from umbel.privacy.randomness import SecureGenerator
from umbel.privacy.secure_sum.keys import KEY_BYTES
from umbel.privacy.secure_sum.masks import Int64
from umbel.privacy.secure_sum.thresholds import MAX_SITES

_LARGEST = 2**63 // (MAX_SITES + 1)  # so that no sum of 64 bits can wrap
_CHUNK = 1 << 18


class OutOfRange(ArithmeticError):
    """The error raised when a number is too large for a masked sum, or is not finite."""


class Format(NamedTuple):
    """A fixed-point format: integers modulo 2**bits, where the integer 1 stands for the real number `step`."""

    bits: int
    step: float


WIDE = Format(64, 2.0**-26)


class Total(NamedTuple):
    """A round's unmasked sum: the update, the other numbers such as counts, and whether the update overflowed."""

    update: Int64  # in steps of the round's format
    others: Tensor
    wrapped: bool


def to_integers(values: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Round float64 `values` to int64, overwriting the input. With a generator, round stochastically, without bias."""
    if not all_finite(values) or (len(values) and max(map(abs, torch.aminmax(values))) >= _LARGEST):
        raise OutOfRange()
    if generator is None:
        return values.round_().long()
    return values.add_(torch.rand(len(values), generator=generator)).floor_().long()


def wide_block(update: Tensor, others: Tensor) -> Tensor:
    """Return the 64-bit part of a site's input to a secure sum: `update`'s checksum, then `others` in fixed point."""
    return torch.cat([torch.tensor([_checksum(update.numpy())]), to_integers(others / WIDE.step)])


def random_integers(count: int) -> Tensor:
    """Return random 64-bit integers, which a site sends to spoil a secure sum when its real input is out of range."""
    return torch.from_numpy(SecureGenerator(secrets.token_bytes(KEY_BYTES), "spoil").words(count).view(np.int64))


def read_total(blocks: Sequence[Int64]) -> Total:
    """Decode an unmasked secure sum into the update and the other numbers, and detect overflow by its checksum."""
    update, wide = blocks
    return Total(update, torch.from_numpy(wide[1:] * WIDE.step), wrapped=bool(_checksum(update) != wide[0]))


def _checksum(integers: Int64) -> np.int64:
    """Return the dot product of `integers` with fixed pseudorandom coefficients, modulo 2**64.

    The checksum is linear, so the sites' checksums add up to that of the true sum, and reveal no more than that sum. An
    overflow in a block of b bits goes unnoticed with a probability of about 2**(b - 64).
    """
    parts = []
    for start in range(0, len(integers), _CHUNK):
        part = integers[start : start + _CHUNK]
        parts.append(part @ _coefficients(start)[: len(part)])
    return np.array(parts, np.int64).sum()


@lru_cache(maxsize=8)
def _coefficients(start: int) -> NDArray[np.int64]:
    return SecureGenerator(derive_key(start), "checksum").words(_CHUNK).view(np.int64)
