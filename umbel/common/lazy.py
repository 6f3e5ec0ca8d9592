"""A sequence and a shuffle that work out each item when it is read, so that their length costs no time or memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from umbel.common.seeding import Part, derive_seed

T = TypeVar("T")

_ROUNDS = 6
_WORD = 2**64 - 1


class LazySequence(Sequence[T]):
    """A read-only sequence whose item at each position is `item(position)`."""

    def __init__(self, length: int, item: Callable[[int], T]) -> None:
        self._positions = range(length)
        self._item = item

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._item(position) for position in self._positions[index]]
        return self._item(self._positions[index])


class Shuffle:
    """A seeded random order of the numbers below `count`, which can be read in both directions. It keeps no secret.

    A Feistel network permutes the cells of the smallest square that holds `count`. A result outside the range is
    permuted again until it is inside (Black and Rogaway 2002). Stored runs depend on the order, so it must not change.
    """

    def __init__(self, count: int, *seed: Part) -> None:
        self._count = count
        self._side = math.isqrt(count - 1) + 1
        self._keys = [derive_seed(*seed, number) for number in range(_ROUNDS)]

    def at(self, position: int) -> int:
        """Return the number that the shuffle has at `position`."""
        while True:
            left, right = divmod(position, self._side)
            for key in self._keys:
                left, right = right, (left + _mixed(right + key)) % self._side
            if (position := left * self._side + right) < self._count:
                return position

    def position_of(self, number: int) -> int:
        """Return the position at which the shuffle has `number`."""
        while True:
            left, right = divmod(number, self._side)
            for key in reversed(self._keys):
                left, right = (right - _mixed(left + key)) % self._side, left
            if (number := left * self._side + right) < self._count:
                return number


def _mixed(word: int) -> int:
    """Hash a number of 64 bits with SplitMix64's last step."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31
