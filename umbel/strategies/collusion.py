"""Simulated faulty sites that see a round's honest updates, and all send one vector that is made from them."""

import logging
import math
from functools import cache
from statistics import NormalDist

import torch
from torch import Tensor

from umbel.common.config.schema import FaultsConfig
from umbel.strategies.aggregators.cohort import Cohort

logger = logging.getLogger(__name__)


class Collusion:
    """One round's honest updates, as the faulty sites know them."""

    def __init__(self, config: FaultsConfig) -> None:
        self._config = config
        self._honest = Cohort()

    def observe(self, update: Tensor) -> None:
        self._honest.add(update.clone())  # an aggregator may change its own in place

    def craft(self, like: Tensor, *, faulty: int) -> Tensor:
        """Return what each of the round's `faulty` sites sends. With no honest update that is zero."""
        honest = self._honest
        if not len(honest):
            return torch.zeros_like(like)
        mean = honest.reduce(lambda block: block.double().mean(0))
        if self._config.kind == "ipm":  # inner product manipulation (Xie et al. 2019)
            return (-self._config.scale * mean).to(like.dtype)
        deviation = honest.reduce(lambda block: block.double().std(0)) if len(honest) > 1 else torch.zeros_like(mean)
        if self._config.kind == "alie":  # "a little is enough" (Baruch et al. 2019)
            steps = self._config.deviations or _alie_deviations(len(honest) + faulty, faulty)
        else:
            steps = self._min_max_deviations(mean, deviation)
        return (mean - steps * deviation).to(like.dtype)

    def _min_max_deviations(self, mean: Tensor, deviation: Tensor) -> float:
        """Return how far it can go and stay as near to every honest update as those are to each other.

        This is the min-max attack of Shejwalkar and Houmansadr (2021), solved as a quadratic for each update.
        """
        length = float(deviation.square().sum())
        if not length:
            return 0.0
        widest = float(self._honest.squared_distances().max())
        limits = []
        for update in self._honest:
            offset = mean - update
            along = -float(offset @ deviation)
            room = max(0.0, widest - float(offset.square().sum()))
            limits.append((math.sqrt(along**2 + length * room) - along) / length)
        return min(limits)


@cache
def _alie_deviations(count: int, faulty: int) -> float:
    """Return the paper's z: the furthest that leaves enough honest updates beyond it to make a majority."""
    honest = count - faulty
    supporters = count // 2 + 1 - faulty
    if supporters > 0 and honest > 2 * supporters:
        return NormalDist().inv_cdf((honest - supporters) / honest)
    logger.warning(
        "For %d faulty of %d, ALIE's own rule gives no fault, so it takes faults.deviations = 1.", faulty, count
    )
    return 1.0
