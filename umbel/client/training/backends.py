"""Training backends: how a round's steps are computed. One is chosen for a run, before it starts."""

from collections.abc import Callable, Sequence
from functools import partial

from umbel.client.training.job import Job, Trained
from umbel.client.training.loop import Trainer
from umbel.client.training.stacking import Stack, stack_size, why_no_stack
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext

Outcome = Callable[[], Trained]  # gives one job's result, or raises what its training raised


class Backend:
    """The plain loop, which takes any job. It trains each one when its result is asked for."""

    def __init__(self, context: ModelContext, trainer: Trainer) -> None:
        self._context = context
        self._trainer = trainer
        self.size = 1  # how many jobs it is best given at once

    @classmethod
    def why_not(cls, context: ModelContext, data: Data) -> str:
        """Return why this backend can't train the run, or nothing if it can."""
        return ""

    def train(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Train jobs that have the same first weights and examples."""
        return [partial(self._trainer.train, job) for job in jobs]


class StackedBackend(Backend):
    """Trains many sites or providers as one batch."""

    def __init__(self, context: ModelContext, trainer: Trainer) -> None:
        super().__init__(context, trainer)
        self.size = stack_size(context)

    @classmethod
    def why_not(cls, context: ModelContext, data: Data) -> str:
        return why_no_stack(context, data)

    def train(self, jobs: Sequence[Job]) -> list[Outcome]:
        if len(jobs) < 2:
            return super().train(jobs)
        stack = Stack(self._context, self._trainer, jobs)
        return [partial(stack.trained, index) for index in range(len(jobs))]


def choose_backend(context: ModelContext, data: Data) -> tuple[type[Backend], str]:
    """Return the fastest backend that a simulation can use for the run, and the choice in words."""
    if reason := StackedBackend.why_not(context, data):
        return Backend, f"the plain loop, since {reason}"
    return StackedBackend, "stacked"
