"""The aggregator interface."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from umbel.common.config.catalog import Plugin
from umbel.common.model.layout import Factors, Layout


class Accumulator(Protocol):
    """One round's updates, taken one at a time and always in the same order.

    If it has a mapping named `figures` after `result`, that goes into the round's metrics.
    """

    def add(self, update: Tensor, weight: float) -> None: ...

    def result(self) -> Tensor: ...


class Parameters(NamedTuple):
    """What a round's updates are changes to."""

    layout: Layout
    reference: Tensor
    adapters: Sequence[Factors]


class Aggregator(Plugin):
    """A subclass's fields are its keys under `[strategy]`."""

    linear: ClassVar[bool] = False  # it is the plain mean, whose sensitivity client-level privacy relies on
    refactors: ClassVar[bool] = False  # it rebuilds LoRA's factors, so all updates must start from the same ones

    @abstractmethod
    def begin(self) -> Accumulator:
        """An empty accumulator. It will get at least one flat, finite update, each with a positive weight."""

    def begin_parameters(self, parameters: Parameters) -> Accumulator:
        """The accumulator for the model's parameters, as against its buffers, for a rule that needs their meaning."""
        return self.begin()
