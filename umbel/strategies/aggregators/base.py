"""The aggregator interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol, Self

from pydantic import model_validator
from torch import Tensor

from umbel.common.config.catalog import Plugin
from umbel.common.model.layout import Factors, Layout


class Accumulator(Protocol):
    """Combines one round's updates, which it is given one at a time and in a reproducible order.

    To report metrics for the round, give the accumulator a mapping named `figures`. Umbel reads it after `result`.
    """

    def add(self, update: Tensor, weight: float) -> None:
        """Take one site's flat `update`, with its `weight`, such as the site's number of examples."""

    def result(self) -> Tensor:
        """Return the combined update. Umbel calls this once, after the last `add`."""


class Parameters(NamedTuple):
    """The model's parameters at the start of a round, to which the sites' updates are differences.

    `reference` is the flat vector, `layout` splits it into tensors, and `adapters` locates each LoRA adapter's factors.
    """

    layout: Layout
    reference: Tensor
    adapters: Sequence[Factors]


@dataclass(frozen=True)
class AggregationRound:
    """What an aggregator is told about a round. The model's parameters and its buffers are aggregated separately.

    Attributes:
        round: The round's number, from 1.
        state: A dict for the aggregator's own tensors. It is kept from round to round, and across a resume.
        parameters: The parameters at the start of the round, or None when buffers are being aggregated.
        sites: The names of the sites added so far. During `add`, the last name is that of the current update's site.
        ranks: Under `lora.ranks`, each site's own rank. Its update is zero in the components beyond that.
    """

    round: int
    state: dict[str, Tensor] = field(default_factory=dict)
    parameters: Parameters | None = None
    sites: list[str] = field(default_factory=list)
    ranks: Mapping[str, int] = field(default_factory=dict)


class Aggregator(Plugin):
    """The base class of rules that combine a round's updates into one, such as the mean or the median.

    A subclass overrides `begin`, or `begin_round` if it needs state, the round's number or the sites' names. Either
    returns an accumulator: an object with `add(update, weight)` and `result()`. The subclass's fields become its keys
    under `[strategy]`. Keep state in `AggregationRound.state`, which is checkpointed, and not on the aggregator.

    Attributes:
        linear: True only for the plain mean, whose sensitivity client-level privacy relies on.
        refactors: True if the rule rebuilds LoRA's factors, so that all updates must start from the same factors.

    Example:
        class Updates(list):
            def add(self, update, weight):
                self.append(update)

            def result(self):
                return min(self, key=torch.linalg.vector_norm)

        class Shortest(umbel.Aggregator):
            def begin(self):
                return Updates()
    """

    linear: ClassVar[bool] = False
    refactors: ClassVar[bool] = False

    @model_validator(mode="after")
    def _can_begin(self) -> Self:
        if type(self).begin is Aggregator.begin and type(self).begin_round is Aggregator.begin_round:
            raise ValueError(f"{type(self).__name__} must define begin, or begin_round")
        if hasattr(self, "begin_parameters"):  # ignoring that method would silently change the rule
            raise ValueError(
                f"{type(self).__name__} defines begin_parameters, which Umbel doesn't call. Define "
                "begin_round(self, current), and read current.parameters, which is None for buffers"
            )
        return self

    @property
    def fewest_updates(self) -> int:
        """The smallest number of updates in a round with which this rule works."""
        return 1

    def begin(self) -> Accumulator:
        """Return an empty accumulator for a round. It will get one or more flat, finite updates of positive weight."""
        raise NotImplementedError

    def begin_round(self, current: AggregationRound) -> Accumulator:
        """Return an empty accumulator for one round. By default this calls `begin`.

        Args:
            current: The round's number, the aggregator's saved state, the starting parameters and the sites' names.
        """
        return self.begin()
