"""Banded correlated noise (Choquette-Choo et al. 2023; Kalinin and Lampert 2024), and its privacy cost.

Round i's noise is n_i = w_i - sum over j >= 1 of c_j n_(i-j), where w_i is fresh noise and c_j = binom(2j, j) / 4^j. So
later rounds cancel most of the earlier noise. All the rounds together count as one Gaussian release.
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
    """The limits on a site's participation that the accounting of correlated noise relies on.

    A site's rounds are at least `separation` apart, and number at most `participations` if that is set.
    """

    separation: int
    participations: int | None = None

    @property
    def coefficients(self) -> NDArray[np.float64]:
        return np.array([math.comb(2 * j, j) / 4**j for j in range(min(self.separation, _MOST_BANDS))])

    def squared_sensitivity(self, rounds: int) -> float:
        """Return the squared L2 sensitivity of the first `rounds` rounds together, in units of the clipping norm.

        The worst case is a site that takes part as early and as often as it may. The separation is at least the number
        of bands, so the contributions of its rounds don't overlap.
        """
        squares = self.coefficients**2
        whole, rest = divmod(rounds, self.separation)
        if self.participations is not None and whole >= self.participations:
            return float(self.participations * squares.sum())
        return float(whole * squares.sum() + squares[:rest].sum())

    def releases(self, noise_multiplier: float, rounds: int) -> dict[Release, int]:
        """Return one use of the Gaussian mechanism with the privacy cost of `rounds` rounds of correlated noise."""
        if not rounds:
            return {}
        return {Release(noise_multiplier / math.sqrt(self.squared_sensitivity(rounds)), 1.0): 1}


class BandedSum(PrivateSum):
    """A private sum whose noise is correlated across rounds. `state` holds past noise, and so must stay secret."""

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
