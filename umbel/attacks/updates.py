"""Attacks in which each faulty site spoils its own update, or the faulty sites make one from the honest updates."""

import logging
import math
from functools import cache
from statistics import NormalDist
from typing import TYPE_CHECKING, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.attacks.base import Attack, AttackRound

if TYPE_CHECKING:
    from umbel.strategies.aggregators.cohort import Cohort

logger = logging.getLogger(__name__)


class _Stateless(Attack):
    """An attack that remembers nothing from one round to the next."""

    keeps_state: ClassVar[bool] = False


class Scaled(_Stateless):
    """An attack in which a faulty site multiplies its update by `scale`, to outweigh the honest sites."""

    name: ClassVar[str] = "scaled"
    scale: float = Field(10.0, description="How many times longer a faulty update is than the true one.")

    def spoil(self, update: Tensor, current: AttackRound) -> Tensor:
        return update * self.scale


class Flipped(Scaled):
    """An attack in which a faulty site reverses its update and multiplies it by `scale`, to undo training."""

    name: ClassVar[str] = "flipped"

    def spoil(self, update: Tensor, current: AttackRound) -> Tensor:
        return update * -self.scale


class Random(Scaled):
    """A faulty site sends Gaussian noise that is `scale` times as long as its update."""

    name: ClassVar[str] = "random"

    def spoil(self, update: Tensor, current: AttackRound) -> Tensor:
        noise = torch.randn(len(update), generator=current.generator).to(update)
        return noise * (self.scale * update.norm() / noise.norm())


class InnerProductManipulation(_Stateless):
    """The faulty sites send the mean of the honest updates times minus `scale` (Xie et al. 2019)."""

    name: ClassVar[str] = "ipm"
    scale: float = Field(10.0, description="The honest updates' mean is multiplied by minus this.")

    def collude(self, honest: "Cohort", current: AttackRound) -> Tensor:
        return -self.scale * _mean(honest)


class LittleIsEnough(_Stateless):
    """The faulty sites send the honest mean less a few standard deviations in each entry (Baruch et al. 2019)."""

    name: ClassVar[str] = "alie"
    deviations: float | None = Field(None, description="Standard deviations from the mean. Unset: by the paper's rule.")

    def collude(self, honest: "Cohort", current: AttackRound) -> Tensor:
        steps = self.deviations or _alie_deviations(len(honest) + current.faulty, current.faulty)
        return _mean(honest) - steps * _deviation(honest)


class MinMax(_Stateless):
    """The faulty sites send a vector that is as far from the honest mean as it can be without standing out.

    The vector is no further from any honest update than the two most distant honest updates are from each other
    (Shejwalkar and Houmansadr 2021). Each honest update gives a quadratic bound on the step, and the least is taken.
    """

    name: ClassVar[str] = "min-max"

    def collude(self, honest: "Cohort", current: AttackRound) -> Tensor:
        mean = _mean(honest)
        deviation = _deviation(honest)
        length = float(deviation.square().sum())
        if not length:
            return mean
        widest = float(honest.squared_distances().max())
        limits = []
        for update in honest:
            offset = mean - update
            along = -float(offset @ deviation)
            room = max(0.0, widest - float(offset.square().sum()))
            limits.append((math.sqrt(along**2 + length * room) - along) / length)
        return mean - min(limits) * deviation


def _mean(honest: "Cohort") -> Tensor:
    return honest.reduce(lambda block: block.double().mean(0))


def _deviation(honest: "Cohort") -> Tensor:
    return honest.reduce(lambda block: block.double().std(0, correction=int(len(honest) > 1)))


@cache
def _alie_deviations(count: int, faulty: int) -> float:
    """Return how many standard deviations from the honest mean ALIE's vector lies, with `faulty` of `count` sites.

    The paper takes the largest z at which the faulty sites, with the honest updates that lie even further out, are
    still a majority. Where that rule gives no positive z, the result is 1.
    """
    honest = count - faulty
    supporters = count // 2 + 1 - faulty
    if supporters > 0 and honest > 2 * supporters:
        return NormalDist().inv_cdf((honest - supporters) / honest)
    message = "For %d faulty of %d, ALIE's own rule gives no fault, so it takes faults.deviations = 1."
    logger.warning(message, faulty, count, extra={"code": "alie-without-rule"})
    return 1.0
