"""Training backends: how a round's steps are computed. One is chosen for a run, before it starts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from umbel.common.model.attributes import attributes_restored
from umbel.privacy.mechanism import PrivateSum
from umbel.tasks.context import ModelContext
from umbel.training.examples import Guard, gradients_one_by_one
from umbel.training.job import Job, Trained
from umbel.training.loop import Trainer
from umbel.training.vectorised import LEAST_JOBS, Findings, clipped_sum, train_stack

logger = logging.getLogger(__name__)

Outcome = Callable[[], Trained]  # gives one job's result, or raises what its training raised


class Backend:
    """The plain loop, which takes any job. It trains each one when its result is asked for."""

    def __init__(self, trainer: Trainer, context: ModelContext) -> None:
        self._trainer = trainer
        self._context = context
        self.size = 1  # how many jobs it is best given at once

    def train(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Train jobs that have the same examples."""
        return [partial(self._trainer.train, job) for job in jobs]

    def add_gradients(self, total: PrivateSum, job: Job, guard: Guard) -> None:
        """Add the gradient of each of the job's examples, at the weights that the model holds."""
        for gradient in gradients_one_by_one(self._context, job, guard):
            total.add(gradient)


class VectorisedBackend(Backend):
    """Trains many sites or providers as one stack, or takes the gradients of many examples at once."""

    def __init__(self, trainer: Trainer, context: ModelContext, findings: Findings) -> None:
        super().__init__(trainer, context)
        self._findings = findings
        self._note_once = cache(partial(logger.info, "A stack is trained one by one, after %s"))
        self.size = findings.size

    def train(self, jobs: Sequence[Job]) -> list[Outcome]:
        """A stack that fails can't say whose data was at fault. Its jobs then train alone, to find that out."""
        if len(jobs) >= LEAST_JOBS:
            try:
                with attributes_restored(self._context.model):
                    return train_stack(self._context, self._trainer, self._findings, jobs)
            except Exception as error:
                self._note_once(type(error).__name__)
        return super().train(jobs)

    def add_gradients(self, total: PrivateSum, job: Job, guard: Guard) -> None:
        for first in range(0, len(job.indices), self.size):
            part = replace(job, indices=job.indices[first : first + self.size])
            try:
                with attributes_restored(self._context.model):
                    total.add_clipped(
                        clipped_sum(self._context, self._trainer.losses, self._findings, part, total.clip)
                    )
            except Exception as error:
                self._note_once(type(error).__name__)
                super().add_gradients(total, part, guard)
