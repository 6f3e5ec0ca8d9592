"""Noise and samples from a cryptographic generator, since torch's CPU generator keeps only 32 bits of its seed."""

import math
import os
from fractions import Fraction

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray
from torch import Tensor

from umbel.common.config.schema import SharedConfig
from umbel.common.seeding import Part, derive_key

_CHUNK = 1 << 18


class SecureGenerator:
    """A random generator on a ChaCha20 stream. One key gives an independent stream for each purpose."""

    def __init__(self, key: bytes, purpose: str) -> None:
        if len(key) != 32:
            raise ValueError("A secure generator needs a key of 32 bytes.")
        self._stream = Cipher(algorithms.ChaCha20(derive_key(key.hex(), purpose), bytes(16)), mode=None).encryptor()

    def words(self, count: int) -> NDArray[np.uint64]:
        """Draw `count` uniform integers of 64 bits."""
        words = np.zeros(count, "<u8")
        self._stream.update_into(words.data.cast("B"), words.data.cast("B"))
        return words

    def uniform(self, count: int) -> Tensor:
        """Draw `count` uniform multiples of 2**-53 in [0, 1)."""
        words = torch.from_numpy(self.words(count).view(np.int64))
        return words.bitwise_and_(2**53 - 1).double().mul_(2.0**-53)

    def normal(self, count: int) -> Tensor:
        """Draw `count` standard normal values in float64, by Box and Muller's method."""
        values = torch.empty(2, (count + 1) // 2, dtype=torch.float64)
        for part in values.split(_CHUNK, dim=1):
            radius = self.uniform(part.shape[1]).neg_().add_(1).log_().mul_(-2).sqrt_()
            angle = self.uniform(part.shape[1]).mul_(2 * math.pi)
            torch.cos(angle, out=part[0]).mul_(radius)
            torch.sin(angle, out=part[1]).mul_(radius)
        return values.view(-1)[:count]

    def poisson_sample(self, count: int, rate: float) -> list[int]:
        """Pick each index below `count` independently with the chance `rate`, and return those picked."""
        return np.flatnonzero(self.uniform(count).numpy() < rate).tolist()

    def sparse_poisson_sample(self, count: int, rate: Fraction) -> list[int]:
        """Do as `poisson_sample` does, in a time that grows with the indices that are picked, and not with `count`.

        The gaps between independent picks are geometric. They are drawn with integers alone, so they are exactly so.
        """
        picked = []
        index = self._geometric(rate)
        while index < count:
            picked.append(index)
            index += 1 + self._geometric(rate)
        return picked

    def _geometric(self, rate: Fraction) -> int:
        """Draw the number of misses before the first hit, in trials that each hit with the chance `rate`.

        That number is some whole blocks of 1 / rate misses and a rest, and those two are independent (Bringmann and
        Friedrich 2013).
        """
        block = rate.denominator // rate.numerator
        misses = 0
        while self._all_miss(block, rate):
            misses += block
        while not self._all_miss(rest := self._below(block), rate):
            pass
        return misses + rest

    def _all_miss(self, trials: int, rate: Fraction) -> bool:
        """Return True with the chance (1 - rate) ** trials, where trials * rate is at most 1.

        The loop passes `term` with the chance C(trials, term) * rate ** term. So the chance that it ends at an odd
        term is the binomial series of that power.
        """
        term = 1
        while self._below(term * rate.denominator) < (trials - term + 1) * rate.numerator:
            term += 1
        return term % 2 == 1

    def _below(self, bound: int) -> int:
        """Draw a uniform integer from 0 up to `bound`, which is left out."""
        bits = (bound - 1).bit_length()
        while (value := int.from_bytes(self._stream.update(bytes(-(-bits // 8))), "little") % 2**bits) >= bound:
            pass
        return value


def privacy_key(config: SharedConfig, *owner: Part) -> bytes:
    """Return a 32-byte key for a `SecureGenerator`, from the operating system's randomness.

    With `privacy.seeded` the key is derived from the run's seed and `owner` instead, so that the run can be repeated.
    """
    return derive_key(config.seed, *owner) if config.privacy.seeded else os.urandom(32)
