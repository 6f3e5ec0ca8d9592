"""Noise and samples from a cryptographic generator, since torch's CPU generator keeps only 32 bits of its seed."""

import math
import os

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


def privacy_key(config: SharedConfig, *owner: Part) -> bytes:
    """Return a 32-byte key for a `SecureGenerator`, from the operating system's randomness.

    With `privacy.seeded` the key is derived from the run's seed and `owner` instead, so that the run can be repeated.
    """
    return derive_key(config.seed, *owner) if config.privacy.seeded else os.urandom(32)
