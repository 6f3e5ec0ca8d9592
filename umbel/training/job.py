"""What a training backend is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from umbel.common.errors import UmbelError
from umbel.common.model.layout import Weights
from umbel.common.seeding import Part
from umbel.common.storage.state import State
from umbel.tasks.base import Data
from umbel.tasks.partition import Indices


class Diverged(UmbelError):
    """Training gave numbers that are not finite."""

    def __init__(self, what: str = "loss") -> None:
        super().__init__(f"its {what} turned NaN or infinite, so it keeps its last good state; try a lower train.lr")


@dataclass(frozen=True, kw_only=True)
class Job:
    """One round's training on one site's or one provider's examples."""

    start: Weights
    data: Data
    indices: Indices
    round: int
    owner: Sequence[Part]  # the site, and the provider if there is one: with the round, this seeds the job
    site_only: Sequence[Tensor] = ()
    carried: State | None = None
    state: Mapping[str, Tensor] = field(default_factory=dict)  # the algorithm's, at this site
    received: Mapping[str, Tensor] = field(default_factory=dict)  # the algorithm's parts from the server
    relabel: Callable[[Any, Tensor], Any] | None = None  # changes a batch, given its indices
    noised_gradient: Callable[[], Tensor] | None = None  # if set, each step takes this in place of a batch
    # For a round that is taken in pieces: the steps of this one, the weights at which the first began, and what the
    # earlier steps left in the algorithm's memory.
    span: range | None = None
    origin: Tensor | None = None
    memory: Mapping[str, Any] = field(default_factory=dict)

    def steps_of(self, steps: int) -> range:
        """Return which of a phase's `steps` this job takes."""
        return range(steps)[self.span.start : self.span.stop] if self.span else range(steps)


@dataclass(frozen=True, kw_only=True)
class Trained:
    """The outcome of a job."""

    delta: Tensor
    buffers: Sequence[Tensor]
    site_only: list[Tensor]
    carried: State
    metrics: dict[str, float]
    steps: int
    rates: Sequence[float]  # of the steps that really moved the shared weights
    memory: Mapping[str, Any] = field(default_factory=dict)
