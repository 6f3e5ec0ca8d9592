"""Shamir's secret sharing of 32 bytes, in the field of the least prime above 2**256."""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache

PRIME = 2**256 + 297
SECRET_BYTES = 32
SHARE_BYTES = 33


def split(secret: bytes, *, count: int, threshold: int) -> list[bytes]:
    """Return `count` shares, of which any `threshold` give the secret and fewer tell nothing of it.

    The share at index i is the polynomial's value at i + 1, since its value at 0 is the secret.
    """
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret, "little"))
    shares = []
    for point in range(1, count + 1):
        value = 0
        for coefficient in coefficients:
            value = value * point + coefficient
        shares.append((value % PRIME).to_bytes(SHARE_BYTES, "little"))
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Rebuild a secret from shares, keyed by their index in the result of `split`. Wrong shares go undetected."""
    weights = _lagrange_weights(tuple(index + 1 for index in shares))
    values = (int.from_bytes(share, "little") for share in shares.values())
    secret = sum(weight * value for weight, value in zip(weights, values, strict=True)) % PRIME
    return secret.to_bytes(SHARE_BYTES, "little")[:SECRET_BYTES]


@lru_cache(maxsize=16)
def _lagrange_weights(points: tuple[int, ...]) -> list[int]:
    """Return the Lagrange coefficients that give a polynomial's value at 0 from its values at `points`."""
    weights = []
    for point in points:
        others = [other for other in points if other != point]
        weights.append(math.prod(others) * pow(math.prod(other - point for other in others), -1, PRIME) % PRIME)
    return weights
