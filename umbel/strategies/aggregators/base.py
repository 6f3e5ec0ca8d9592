"""The aggregator interface."""

from abc import abstractmethod
from typing import ClassVar, Protocol

from torch import Tensor

from umbel.common.catalog import Plugin


class Accumulator(Protocol):
    """One round's updates, taken one at a time and always in the same order."""

    def add(self, update: Tensor, weight: float) -> None: ...

    def result(self) -> Tensor: ...


class Aggregator(Plugin):
    """A subclass's fields are its keys under `[strategy]`."""

    linear: ClassVar[bool] = False  # it is the plain mean, whose sensitivity client-level privacy relies on

    @abstractmethod
    def begin(self) -> Accumulator:
        """An empty accumulator. It will get at least one flat, finite update, each with a positive weight."""
