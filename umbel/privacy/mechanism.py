"""The Gaussian mechanism on a sum of clipped updates, which every kind of privacy uses (McMahan et al. 2018)."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from umbel.common.errors import UsageError
from umbel.privacy.accounting import Release
from umbel.privacy.config import PrivacyConfig
from umbel.privacy.ledger import Cost
from umbel.privacy.randomness import SecureGenerator

_MARGIN = 1 - 2.0**-22  # so that rounding the scaled entries to float32 can't lift the norm above the bound
_GRID = 2.0**-20  # the spacing of the grid that results are rounded to, in standard deviations of the noise


def clip_factor(update: Tensor, bound: float) -> float:
    """Return the factor that scales `update` to an L2 norm of at most `bound`, or 0 if the norm isn't finite."""
    norm = float(torch.linalg.vector_norm(update, dtype=torch.float64))
    if not math.isfinite(norm):
        return 0.0
    return 1.0 if norm <= bound else bound / norm * _MARGIN


def clip_factors(norms: Tensor, bound: float) -> Tensor:
    """Return the `clip_factor` of several updates from their norms, without making the host wait for a GPU."""
    return torch.where(norms <= bound, 1.0, bound / norms * _MARGIN).nan_to_num_(0.0)


def clip(update: Tensor, bound: float) -> Tensor:
    """Return `update` scaled to an L2 norm of at most `bound`. An update that isn't finite becomes zeros."""
    factor = clip_factor(update, bound)
    if factor == 0:
        return torch.zeros_like(update)
    return update if factor == 1 else update * factor


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """The settings of the Gaussian mechanism for one noised release. All are public: none depends on the data."""

    clip: float
    noise_multiplier: float
    sample_rate: float
    divisor: float  # the noised sum is divided by this to give a mean
    honest: int = 0  # under distributed noise, the number of sites whose shares add up to `noise_multiplier`
    unit: str = "provider"  # the unit of privacy, when a site adds the noise
    steps: int = 1  # the noised sums in one release

    @classmethod
    def of(cls, privacy: PrivacyConfig, *, sample_rate: float, divisor: float) -> Self:
        if not (privacy.clip and privacy.noise_multiplier and 0 < sample_rate <= 1 and divisor):
            raise UsageError(
                "The privacy settings are incomplete: clip, noise_multiplier and a rate are needed.",
                code="incomplete-privacy",
            )
        noise = privacy.noise_multiplier
        return cls(clip=privacy.clip, noise_multiplier=noise, sample_rate=sample_rate, divisor=divisor)

    @property
    def release(self) -> Release:
        return self.cost().release

    def cost(self, claimed: int = 1) -> Cost:
        """Return the privacy cost of one noised result, in the form that the privacy ledger stores.

        Under distributed noise, `claimed` is the number of sites whose noise this site can be sure stays secret.
        """
        sure = min(claimed, self.honest)
        return Cost(self.noise_multiplier, self.sample_rate, self.honest, sure, self.unit, self.steps)


class NoiseAhead(SecureGenerator):
    """A generator that draws each vector of noise in `pool`, while the step before it is computed.

    It gives the values that a plain `SecureGenerator` gives, for at most `draws` calls of `normal` with this `size`.
    """

    def __init__(self, key: bytes, purpose: str, pool: Executor, *, size: int, draws: int) -> None:
        super().__init__(key, purpose)
        draw = super().normal
        self._pending = (pool.submit(draw, size) for _ in range(draws))
        self._next = next(self._pending, None)

    def normal(self, count: int) -> Tensor:
        assert self._next is not None, "the round has paid for no more noise"
        values = self._next.result()
        assert len(values) == count
        self._next = next(self._pending, None)
        return values


class PrivateSum:
    """A running sum of updates, each clipped to the L2 norm `clip`, whose `result` adds Gaussian noise.

    It holds one vector, with the shape and device of `like`, however many updates are added.
    """

    def __init__(self, mechanism: Mechanism, generator: SecureGenerator, like: Tensor) -> None:
        self._mechanism = mechanism
        self._generator = generator
        self.clip = mechanism.clip
        self.total = torch.zeros_like(like, dtype=torch.float64)

    def add(self, update: Tensor, weight: float = 1.0) -> None:
        """Clip one unit's update and add it. `weight` is ignored, since a weight would raise the sensitivity."""
        update = update.double()
        if factor := clip_factor(update, self.clip):
            self.total.add_(update, alpha=factor)

    def add_clipped(self, total: Tensor) -> None:
        """Add a sum of several units' updates, each of which the caller has already clipped to the norm `clip`."""
        self.total.add_(total)

    def result(self) -> Tensor:
        """Add the noise to the sum, even if it is empty, and return the mean.

        The noised sum is rounded to a public grid, so that its lowest floating-point bits reveal nothing of the true
        sum.
        """
        deviation = self._mechanism.noise_multiplier * self.clip
        noised = self._noise().mul_(deviation).add_(self.total)
        step = deviation * _GRID
        noised.div_(step).round_().add_(0.0).mul_(step)  # adding zero drops the sign of a zero
        return noised.div_(self._mechanism.divisor)

    def _noise(self) -> Tensor:
        """Return the noise for this release, before it is scaled by the noise multiplier and the clipping norm."""
        return self._generator.normal(len(self.total)).to(self.total.device)
