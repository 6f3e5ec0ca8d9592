"""The Gaussian mechanism on a sum of clipped updates, which every kind of privacy uses (McMahan et al. 2018)."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from umbel.common.config.schema import PrivacyConfig
from umbel.common.errors import UsageError
from umbel.privacy.accounting import Release
from umbel.privacy.ledger import Cost
from umbel.privacy.randomness import SecureGenerator

_MARGIN = 1 - 2.0**-22  # so that rounding the scaled entries to float32 can't lift the norm above the bound
_GRID = 2.0**-20  # of the noise's deviation


def clip_factor(update: Tensor, bound: float) -> float:
    """Return the factor that brings `update` within `bound`: 1 if it is within, and 0 if its norm isn't finite."""
    norm = float(torch.linalg.vector_norm(update, dtype=torch.float64))
    if not math.isfinite(norm):
        return 0.0
    return 1.0 if norm <= bound else bound / norm * _MARGIN


def clip(update: Tensor, bound: float) -> Tensor:
    factor = clip_factor(update, bound)
    return update if factor == 1 else update * factor if factor else torch.zeros_like(update)


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """The public settings of one release. None comes from the data."""

    clip: float
    noise_multiplier: float
    sample_rate: float
    divisor: float
    honest: int = 0  # under distributed noise, the sites whose shares add up to `noise_multiplier`
    unit: str = "provider"  # of noise that a site adds
    steps: int = 1  # the noised sums in one release

    @classmethod
    def of(cls, privacy: PrivacyConfig, *, sample_rate: float, divisor: float) -> Self:
        if not (privacy.clip and privacy.noise_multiplier and 0 < sample_rate <= 1 and divisor):
            raise UsageError("The privacy settings are incomplete: clip, noise_multiplier and a rate are needed.")
        return cls(
            clip=privacy.clip,
            noise_multiplier=privacy.noise_multiplier,
            sample_rate=sample_rate,
            divisor=divisor,
        )

    @property
    def release(self) -> Release:
        return self.cost().release

    def cost(self, claimed: int = 1) -> Cost:
        """Return a release's cost to a site that can be sure of `claimed` shares, if the noise is distributed."""
        sure = min(claimed, self.honest)
        return Cost(self.noise_multiplier, self.sample_rate, self.honest, sure, self.unit, self.steps)


class PrivateSum:
    """A running sum to which each unit adds at most `clip`, whatever it hands in. Memory is one vector."""

    def __init__(self, mechanism: Mechanism, generator: SecureGenerator, like: Tensor) -> None:
        self._mechanism = mechanism
        self._generator = generator
        self.clip = mechanism.clip
        self.total = torch.zeros_like(like, dtype=torch.float64)

    def add(self, update: Tensor, weight: float = 1.0) -> None:
        """Add one unit's update. Units count alike, whatever `weight` they claim."""
        update = update.double()
        if factor := clip_factor(update, self.clip):
            self.total.add_(update, alpha=factor)

    def add_clipped(self, total: Tensor) -> None:
        """Add the sum of some units' updates, each of which the caller has brought within `clip`."""
        self.total.add_(total)

    def result(self) -> Tensor:
        """Return the noised mean. An empty sum gets its noise too.

        The noised sum is rounded to a public grid, so that its lowest bits tell nothing of the sum under the noise.
        """
        deviation = self._mechanism.noise_multiplier * self.clip
        noised = self._noise().mul_(deviation).add_(self.total)
        step = deviation * _GRID
        noised.div_(step).round_().add_(0.0).mul_(step)  # adding zero drops the sign of a zero
        return noised.div_(self._mechanism.divisor)

    def _noise(self) -> Tensor:
        """Return this release's noise, in units of its deviation."""
        return self._generator.normal(len(self.total)).to(self.total.device)
