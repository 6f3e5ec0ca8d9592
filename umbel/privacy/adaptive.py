"""Adaptive clipping (Andrew et al. 2021): the clipping norm follows a private estimate of a quantile of the norms.

Each unit adds 1/2 to a count if its update's norm is within the bound, and -1/2 if not. The count gets noise of
standard deviation u, and the updates get the noise multiplier (z^-2 - (2u)^-2)^-1/2. Together they cost as much as one
release at the multiplier z.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from umbel.common.errors import UsageError
from umbel.privacy.mechanism import Mechanism, PrivateSum, clip_factor
from umbel.privacy.randomness import SecureGenerator

CLIP = "clip"  # the clipping norm's key in the saved state and in a round's metrics
_COUNT_NOISE = 1 / 20  # u, as a share of the expected count
_RATE = 0.2
_RANGE = (1e-9, 1e9)  # the same as for `privacy.clip`


def update_multiplier(noise_multiplier: float, expected: float) -> float:
    """Return the noise multiplier for updates under adaptive clipping, which is higher than the run's overall one.

    Part of the budget goes on a noised count of the updates within the clipping norm. `expected` is the mean number of
    updates in a round. Raise `UsageError` if the count alone would use the whole budget.
    """
    deviation = _COUNT_NOISE * expected
    if 2 * deviation <= noise_multiplier:
        raise UsageError(
            f"privacy.clip_quantile needs more than {noise_multiplier / 2 / _COUNT_NOISE:.3g} units in a round at this "
            f"noise, and there are {expected:g}: their count alone would spend the budget. Sample more, or unset it.",
            code="too-few-units-for-quantile",
        )
    return (noise_multiplier**-2 - (2 * deviation) ** -2) ** -0.5


class AdaptiveSum(PrivateSum):
    """A private sum that reads its clipping norm from `state`. `result` writes the next round's norm back there."""

    def __init__(
        self, mechanism: Mechanism, generator: SecureGenerator, like: Tensor, quantile: float, state: dict[str, Tensor]
    ) -> None:
        bound = float(state.get(CLIP, mechanism.clip))
        multiplier = update_multiplier(mechanism.noise_multiplier, mechanism.divisor)
        super().__init__(replace(mechanism, clip=bound, noise_multiplier=multiplier), generator, like)
        self._quantile = quantile
        self._state = state
        self._count = 0.0
        self.figures = {CLIP: bound}

    def add(self, update: Tensor, weight: float = 1.0) -> None:
        self._count += 0.5 if clip_factor(update, self.clip) == 1 else -0.5
        super().add(update)

    def result(self) -> Tensor:
        mean = super().result()
        expected = self._mechanism.divisor
        noised = self._count + _COUNT_NOISE * expected * float(self._generator.normal(1))
        within = round(noised / expected, 6) + 0.5  # rounded, so that the lowest bits tell nothing of the count
        following = self.clip * math.exp(-_RATE * (min(max(within, 0), 1) - self._quantile))
        self._state[CLIP] = torch.tensor(following, dtype=torch.float64).clamp(*_RANGE)
        return mean
