"""The aggregator interface."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol, Self

from pydantic import model_validator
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


@dataclass(frozen=True)
class AggregationRound:
    """One round of one thing that is aggregated: the model's parameters, or its buffers.

    Attributes:
        round: The round, from 1.
        state: Named tensors that you put here are here again in the next round, after a resume too.
        parameters: What the updates are changes to. It is None for buffers.
        sites: The names of the sites so far. During `add`, the last is the one whose update that is.
    """

    round: int
    state: dict[str, Tensor] = field(default_factory=dict)
    parameters: Parameters | None = None
    sites: list[str] = field(default_factory=list)


class Aggregator(Plugin):
    """Turns a round's updates into one. A subclass's fields are its keys under `[strategy]`.

    It writes `begin`, or `begin_round` if it needs state, the round or the sites' names. Either returns an object
    with `add(update, weight)` and `result()`. It keeps nothing on itself: state goes in `AggregationRound.state`.
    """

    linear: ClassVar[bool] = False  # it is the plain mean, whose sensitivity client-level privacy relies on
    refactors: ClassVar[bool] = False  # it rebuilds LoRA's factors, so all updates must start from the same ones

    @model_validator(mode="after")
    def _can_begin(self) -> Self:
        if type(self).begin is Aggregator.begin and type(self).begin_round is Aggregator.begin_round:
            raise ValueError(f"{type(self).__name__} must define begin, or begin_round")
        if hasattr(self, "begin_parameters"):  # it would be skipped in silence, and the run would use another rule
            raise ValueError(
                f"{type(self).__name__} defines begin_parameters, which Umbel doesn't call. Define "
                "begin_round(self, current), and read current.parameters, which is None for buffers"
            )
        return self

    @property
    def fewest_updates(self) -> int:
        """The number of updates that a round must have for this rule."""
        return 1

    def begin(self) -> Accumulator:
        """Return an empty accumulator. It will get at least one flat, finite update, each with a positive weight."""
        raise NotImplementedError

    def begin_round(self, current: AggregationRound) -> Accumulator:
        """Return an empty accumulator for `current`. By default that is what `begin` returns."""
        return self.begin()
