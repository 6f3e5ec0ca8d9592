"""How the server picks each round's step and width, from public settings and the sums that it has seen."""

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
    """Gives a round's format, and learns from its sum. The checkpoint keeps `state`."""

    def __init__(self) -> None:
        self.state: State = {}

    @abstractmethod
    def format(self) -> Format: ...

    @abstractmethod
    def observe(self, total: Total) -> bool:
        """Take in the sum that `format` gave, and return whether it is good enough to use."""


class _Following(Scale):
    """Sizes the step by the larger of the last two sums. With none to go by, it takes the wide format."""

    def format(self) -> Format:
        size = max(self.state.get("sizes", []), default=0)
        if not size:
            return WIDE
        bits, headroom = self._width()
        return Format(bits, size * headroom / 2 ** (bits - 1))

    @abstractmethod
    def _width(self) -> tuple[int, float]:
        """Return the bits, and how many times a sum's size fits in half the modulus."""

    def _remember(self, size: float) -> None:
        self.state = {"sizes": [*self.state.get("sizes", [])[-1:], size], "sums": self.state.get("sums", 0) + 1}

    def _forget(self) -> None:
        self.state = self.state | {"sizes": []}


class PeakScale(_Following):
    """For entries of any distribution. It leaves ample room above the largest, and uses no sum that wraps."""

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
    """For rotated entries. It leaves a few deviations of room, so that few bits do, and a few entries may wrap."""

    def __init__(self, bits: int, *, weighted: bool, tolerant: bool) -> None:
        """`weighted` says that updates are multiplied by counts. Unless it is `tolerant`, it uses no sum that wraps."""
        super().__init__()
        self._bits = bits
        self._first = Format(32, 2.0**-12 if weighted else 2.0**-22)
        self._tolerant = tolerant

    def format(self) -> Format:
        return super().format() if self.state else self._first

    def observe(self, total: Total) -> bool:
        used = self.format()
        size = _root_mean_square(total.update)
        guessed = not self.state  # a wrap is then far larger than the sum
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
    """For distributed noise, whose step is part of the guarantee. Each wrap adds a bit for the rest of the run."""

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
    """Return how many deviations fit in half the modulus. Past 8 bits, half of each further bit goes to room."""
    return 4 if bits <= 4 else 6 * 2 ** max(0, (bits - 8) / 2)


def least_rotated_bits(sites: int) -> int:
    """Return the fewest bits at which a sum is larger than the error of rounding at that many sites."""
    return next(bits for bits in range(4, 33) if 2 ** (bits - 1) / gaussian_headroom(bits) > 1.2 * math.sqrt(sites / 6))


def _root_mean_square(integers: Int64) -> float:
    return math.sqrt(np.square(integers, dtype=np.float64).mean())


def _is_saturated(size: float, used: Format) -> bool:
    return size > _SATURATED * 2 ** (used.bits - 1)
