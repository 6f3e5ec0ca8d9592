"""How the server picks the fixed-point format of each round's secure sum, from public settings and earlier sums.

A step that is too coarse loses precision, and one that is too fine makes the sum overflow (wrap).
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from umbel.common.storage.state import State
from umbel.privacy.secure_sum.masks import Int64
from umbel.privacy.secure_sum.numbers import WIDE, Format, Total

_SATURATED = 0.4  # of half the modulus. A sum that has wrapped everywhere has a root mean square of 0.58.
_SETTLING_SUMS = 3  # the first sums change quickly in size, while a codec finds its directions
_SETTLING_BITS = 12
_SETTLING_HEADROOM = 48
_WIDENING = 1.25


class Scale(ABC):
    """A rule that picks each round's fixed-point format from the earlier sums. `state` is saved in the checkpoint."""

    def __init__(self) -> None:
        self.state: State = {}

    @abstractmethod
    def format(self) -> Format:
        """Return the step and the bit width for the next sum."""

    @abstractmethod
    def observe(self, total: Total) -> bool:
        """Adapt the next fixed-point format to this round's sum. Return False if overflow has made the sum unusable."""


class _Following(Scale):
    """Picks a secure sum's fixed-point step in proportion to the larger of the last two sums, or 64 bits if none."""

    def format(self) -> Format:
        size = max(self.state.get("sizes", []), default=0)
        if not size:
            return WIDE
        bits, headroom = self._width()
        return Format(bits, size * headroom / 2 ** (bits - 1))

    @abstractmethod
    def _width(self) -> tuple[int, float]:
        """Return the bit width and the headroom, which is the ratio of half the modulus to a recent sum's size."""

    def _remember(self, size: float) -> None:
        self.state = {"sizes": [*self.state.get("sizes", [])[-1:], size], "sums": self.state.get("sums", 0) + 1}

    def _forget(self) -> None:
        self.state = self.state | {"sizes": []}


class PeakScale(_Following):
    """Picks a secure sum's fixed-point format to fit the largest entry of recent sums, and rejects any overflow."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self._bits = bits

    def observe(self, total: Total) -> bool:
        if total.wrapped:
            self._forget()
        else:
            self._remember(max(int(total.update.max()), -int(total.update.min())) * self.format().step)
        return not total.wrapped

    def _width(self) -> tuple[int, float]:
        return self._bits, 2 ** (self._bits / 4)


class GaussianScale(_Following):
    """Picks a secure sum's fixed-point format for randomly rotated updates, whose entries are close to Gaussian.

    It leaves room for only a few standard deviations. So few bits are needed, and a few entries may overflow.
    """

    def __init__(self, bits: int, *, weighted: bool, tolerant: bool) -> None:
        """Set up the choice of a fixed-point format, with no earlier sums to go by.

        Args:
            bits: The bit width, once the sums' size has settled.
            weighted: Whether the sites multiply their updates by counts of examples, which needs a coarser first step.
            tolerant: Whether a sum in which a few entries overflowed may still be used.
        """
        super().__init__()
        self._bits = bits
        self._first = Format(32, 2.0**-12 if weighted else 2.0**-22)
        self._tolerant = tolerant

    def format(self) -> Format:
        return super().format() if self.state else self._first

    def observe(self, total: Total) -> bool:
        used = self.format()
        size = _root_mean_square(total.update)
        guessed = not self.state  # the first format has so much room that one wrapped entry would swamp the sum
        if total.wrapped and (guessed or not self._tolerant or _is_saturated(size, used)):
            if used.bits < _SETTLING_BITS:
                self.state = {"sizes": [size * used.step], "sums": _SETTLING_SUMS - 1}
            else:
                self._forget()
            return False
        self._remember(size * used.step * (_WIDENING if total.wrapped else 1))
        return True

    def _width(self) -> tuple[int, float]:
        if self.state["sums"] < _SETTLING_SUMS and self._bits < _SETTLING_BITS:
            return _SETTLING_BITS, _SETTLING_HEADROOM
        return self._bits, gaussian_headroom(self._bits)


class NoiseScale(Scale):
    """Picks a secure sum's fixed-point format under distributed noise: a fixed step, and one more bit per overflow."""

    def __init__(self, least: Format) -> None:
        super().__init__()
        self._least = least

    def format(self) -> Format:
        return Format(min(WIDE.bits, self._least.bits + self.state.get("wraps", 0)), self._least.step)

    def observe(self, total: Total) -> bool:
        saturated = _is_saturated(_root_mean_square(total.update), self.format())
        self.state = {"wraps": self.state.get("wraps", 0) + total.wrapped}
        return not (total.wrapped and saturated)


def gaussian_headroom(bits: int) -> float:
    """Return how many standard deviations of a Gaussian sum should fit in half the modulus, at this bit width.

    Each bit beyond 8 is split evenly between more headroom and more precision.
    """
    return 4 if bits <= 4 else 6 * 2 ** max(0, (bits - 8) / 2)


def least_rotated_bits(sites: int) -> int:
    """Return the fewest bits per entry at which a secure sum of `sites` rotated updates exceeds its rounding error."""
    return next(bits for bits in range(4, 33) if 2 ** (bits - 1) / gaussian_headroom(bits) > 1.2 * math.sqrt(sites / 6))


def _root_mean_square(integers: Int64) -> float:
    return math.sqrt(np.square(integers, dtype=np.float64).mean())


def _is_saturated(size: float, used: Format) -> bool:
    """Return whether a sum's root mean square, `size`, is so large that many of its entries must have overflowed."""
    return size > _SATURATED * 2 ** (used.bits - 1)
