"""Banded correlated noise (Choquette-Choo et al. 2023; Kalinin and Lampert 2024), and what it costs.

Round i's noise is n_i = w_i - sum over j >= 1 of c_j n_(i-j), where w_i is fresh and c_j = binom(2j, j) / 4^j. Later
rounds so take most of the earlier noise back. All the rounds together are one Gaussian release.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from umbel.privacy.accounting import Release
from umbel.privacy.mechanism import Mechanism, PrivateSum
from umbel.privacy.randomness import SecureGenerator

_MOST_BANDS = 32  # the server keeps a vector for each


@dataclass(frozen=True)
class Limits:
    """A site takes part at least `separation` rounds apart, and at most `participations` times if that is set."""

    separation: int
    participations: int | None = None

    @property
    def coefficients(self) -> NDArray[np.float64]:
        return np.array([math.comb(2 * j, j) / 4**j for j in range(min(self.separation, _MOST_BANDS))])

    def squared_sensitivity(self, rounds: int) -> float:
        """Return it for a site that takes every turn as early as it may. No two turns' coefficients overlap."""
        squares = self.coefficients**2
        whole, rest = divmod(rounds, self.separation)
        if self.participations is not None and whole >= self.participations:
            return float(self.participations * squares.sum())
        return float(whole * squares.sum() + squares[:rest].sum())

    def releases(self, noise_multiplier: float, rounds: int) -> dict[Release, int]:
        if not rounds:
            return {}
        return {Release(noise_multiplier / math.sqrt(self.squared_sensitivity(rounds)), 1.0): 1}


class BandedSum(PrivateSum):
    """Keeps the latest rounds' noise in `state`, which must stay as secret as the noise itself."""

    def __init__(
        self, mechanism: Mechanism, generator: SecureGenerator, like: Tensor, limits: Limits, state: dict[str, Tensor]
    ) -> None:
        super().__init__(mechanism, generator, like)
        self._coefficients = limits.coefficients[1:].tolist()
        self._state = state

    def _noise(self) -> Tensor:
        noise = super()._noise()
        earlier = [self._state[f"noise {age}"] for age in range(len(self._state))]
        for coefficient, past in zip(self._coefficients, earlier, strict=False):
            noise.sub_(past.to(noise.device), alpha=coefficient)
        kept = [noise, *earlier][: len(self._coefficients)]
        self._state.update({f"noise {age}": each for age, each in enumerate(kept)})
        return noise.clone()
