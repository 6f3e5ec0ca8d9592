"""What a training backend is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from umbel.common.errors import UmbelError
from umbel.common.model.layout import Weights
from umbel.common.model.updates import Updates
from umbel.common.seeding import Part
from umbel.common.storage.state import State
from umbel.tasks.base import Data
from umbel.tasks.splits.partition import Indices


class Diverged(UmbelError):
    """Training gave numbers that are not finite."""

    def __init__(self, what: str = "loss") -> None:
        super().__init__(f"its {what} turned NaN or infinite, so it keeps its last good state; try a lower train.lr")


@dataclass(frozen=True, kw_only=True)
class Job:
    """A request for one round's local training, on one site's examples or on one provider's.

    Attributes:
        start: The weights that training starts from.
        data: The data that this process has loaded. In a simulation it is every site's.
        indices: The positions in `data` of the examples to train on.
        round: The round's number, from 1.
        owner: The site's name, and the provider's if there is one. With the round, it seeds the job's randomness.
        site_only: The site's values of the tensors that never leave it. Empty means their initial values.
        carried: The state of the optimiser and of the loss scaler, if the site keeps them from earlier steps.
        state: The algorithm's state at this site.
        received: The tensors that the algorithm sent from the server beside the model.
        relabel: An attack. It takes a batch and the examples' positions in `data`, and returns the batch to use. It may
            change inputs as well as labels, draw from the global generators and keep state: every backend calls it
            once for each batch, in order, in the training process.
        noised_gradient: Under example-level privacy, gives each step its clipped and noised gradient, in place of a
            batch.
        rank: The site's own LoRA rank, if the run has `lora.ranks`.
        span: The steps to take now, if the round's training is done in pieces, as under QuAFL.
        origin: The weights from which the first piece started, if they are not `start`.
        memory: What earlier pieces left in the algorithm's `step.memory`.
    """

    start: Weights
    data: Data
    indices: Indices
    round: int
    owner: Sequence[Part]
    site_only: Sequence[Tensor] = ()
    carried: State | None = None
    state: Mapping[str, Tensor] = field(default_factory=dict)
    received: Mapping[str, Tensor] = field(default_factory=dict)
    relabel: Callable[[Any, Tensor], Any] | None = None
    noised_gradient: Callable[[], Tensor] | None = None
    rank: int | None = None
    span: range | None = None
    origin: Tensor | None = None
    memory: Mapping[str, Any] = field(default_factory=dict)

    def steps_of(self, steps: int) -> range:
        """Return the numbers of the optimiser steps to take now: all the round's `steps`, or the part in `span`."""
        return range(steps)[self.span.start : self.span.stop] if self.span else range(steps)


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """All that one job's local training has produced, apart from its update.

    Attributes:
        buffers: The values of the model's buffers after training.
        site_only: The values of the tensors that never leave the site.
        carried: The state of the optimiser and of the loss scaler, if later steps will need it.
        metrics: The means of the loss and its parts, and the last learning rate; or what the task's `fit` returned.
        steps: The number of local steps, or None if the task's own `fit` took them, where Umbel can't count them.
        rates: The learning rates of the steps that really moved the shared weights.
        memory: What the steps left in the algorithm's `step.memory`.
    """

    buffers: Sequence[Tensor]
    site_only: list[Tensor]
    carried: State
    metrics: dict[str, float]
    steps: int | None
    rates: Sequence[float]
    memory: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Trained(TrainingRecord):
    """The result of one job's local training. `delta` is the change of the shared parameters, as one flat vector."""

    delta: Tensor


class TrainedBatch(NamedTuple):
    """The results of the jobs of one client batch, in the jobs' order.

    Attributes:
        updates: Each job's change of the shared parameters. That of a job which failed means nothing.
        records: The rest of each job's result, or the exception that the job would have raised alone.
    """

    updates: Updates
    records: Sequence[TrainingRecord | Exception]

    def record(self, row: int) -> TrainingRecord:
        """Return one job's result without its update, or raise that job's exception."""
        if isinstance(record := self.records[row], Exception):
            raise record
        return record

    def result(self, row: int) -> Trained:
        """Return one job's whole result, with its update built, or raise that job's exception."""
        fields: dict[str, Any] = {**vars(self.record(row)), "delta": self.updates.take([row]).matrix()[0]}
        return Trained(**fields)
