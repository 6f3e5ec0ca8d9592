"""From real numbers to the integers of a masked sum, and back.

A sum has two blocks. The update's has a step and a width that the server picks for the round, and only the sum has to
fit in it. The wide block holds all else at a fixed step, and starts with a checksum that shows if the first wrapped.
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
from umbel.privacy.secure_sum.masks import Block, Int64, Residues
from umbel.privacy.secure_sum.thresholds import MAX_SITES

_LARGEST = 2**63 // (MAX_SITES + 1)  # so that no sum of 64 bits can wrap
_CHUNK = 1 << 18


class OutOfRange(ArithmeticError):
    """A number is too large for a sum, or is not finite."""


class Format(NamedTuple):
    """Integers modulo 2**bits, of which 1 stands for `step`."""

    bits: int
    step: float


WIDE = Format(64, 2.0**-26)


class Total(NamedTuple):
    """A round's sum."""

    update: Int64  # in steps of the round's format
    others: Tensor
    wrapped: bool


def blocks_of(size: int, bits: int, others: int) -> list[Block]:
    return [Block(size, bits), Block(1 + others, WIDE.bits)]


def to_integers(values: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Round float64 `values`, which are used up. With a generator it rounds at random, and so without bias."""
    if not all_finite(values) or (len(values) and max(map(abs, torch.aminmax(values))) >= _LARGEST):
        raise OutOfRange()
    if generator is None:
        return values.round_().long()
    return values.add_(torch.rand(len(values), generator=generator)).floor_().long()


def site_input(update: Tensor, bits: int, others: Tensor) -> Residues:
    """Return what a site masks. `update` holds integers, and `others` real numbers."""
    integers = update.numpy()
    wide = np.concatenate([[_checksum(integers)], to_integers(others / WIDE.step).numpy()])
    return Residues(blocks_of(len(update), bits, len(others)), [integers, wide])


def spoiled_input(blocks: Sequence[Block]) -> Residues:
    """Return random integers, for a site whose numbers are out of range. The whole sum then shows as wrapped.

    A refusal would tell the server of this site alone, and it could find an entry by trying one step after another.
    """
    values = Residues(blocks)
    values.mask(secrets.token_bytes(KEY_BYTES))
    return values


def read_total(blocks: Sequence[Int64]) -> Total:
    update, wide = blocks
    return Total(update, torch.from_numpy(wide[1:] * WIDE.step), wrapped=bool(_checksum(update) != wide[0]))


def _checksum(integers: Int64) -> np.int64:
    """Return a random linear form modulo 2**64, which is the wide block's own modulus, so its sum tells no more.

    A wrap of a block of b bits leaves it unchanged with a chance of about 2**(b - 64).
    """
    starts = range(0, len(integers), _CHUNK)
    parts = [
        part @ _coefficients(start)[: len(part)] for start in starts for part in [integers[start : start + _CHUNK]]
    ]
    return np.array(parts, np.int64).sum()


@lru_cache(maxsize=8)
def _coefficients(start: int) -> NDArray[np.int64]:
    return SecureGenerator(derive_key(start), "checksum").words(_CHUNK).view(np.int64)
