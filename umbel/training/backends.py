"""Training backends, which compute a round's local steps one job at a time or many at once. A run uses one."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from umbel.common.model.attributes import attributes_restored
from umbel.common.model.nested import cloned
from umbel.common.seeding import global_generators
from umbel.privacy.mechanism import PrivateSum
from umbel.tasks.context import ModelContext
from umbel.training.examples import Guard, gradients_one_by_one
from umbel.training.job import Job, Trained, TrainedBatch
from umbel.training.loop import Trainer
from umbel.training.vectorised import LEAST_JOBS, Findings, Unsuited, clipped_sum, train_client_batch

logger = logging.getLogger(__name__)

Outcome = Callable[[], Trained]  # gives one job's result, or raises what its training raised


class Backend:
    """Runs local training jobs one at a time with the ordinary loop, which works for any model and algorithm."""

    def __init__(self, trainer: Trainer, context: ModelContext) -> None:
        self._trainer = trainer
        self._context = context
        self.size = 1  # the best number of jobs for one call of `train`

    def train(self, jobs: Sequence[Job]) -> TrainedBatch | list[Outcome]:
        """Train the jobs as one client batch, or else return for each job a function that trains it alone."""
        return [partial(self._trainer.train, job) for job in jobs]

    def outcomes(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Return for each job a function that gives its result or raises its error, however the jobs are trained."""
        trained = self.train(jobs)
        if isinstance(trained, TrainedBatch):
            return [partial(trained.result, row) for row in range(len(jobs))]
        return trained

    def add_gradients(self, total: PrivateSum, job: Job, guard: Guard) -> None:
        """Add each example's gradient, at the model's present weights, to DP-SGD's clipped sum `total`."""
        for gradient in gradients_one_by_one(self._context, job, guard):
            total.add(gradient)


class VectorisedBackend(Backend):
    """Speeds up training with `torch.func.vmap`: many sites' models at once, or many per-example gradients."""

    def __init__(self, trainer: Trainer, context: ModelContext, findings: Findings) -> None:
        super().__init__(trainer, context)
        self._findings = findings
        self._note_once = cache(partial(logger.info, "A client batch is trained one by one, since %s."))
        self.size = findings.size

    def train(self, jobs: Sequence[Job]) -> TrainedBatch | list[Outcome]:
        """Train the jobs together under vmap, unless they are too few or do something that vmap can't follow.

        An error in the user's code also has them trained one by one, so that it belongs to the job that caused it.
        """
        jobs = [self._replayable(job) for job in jobs]
        if len(jobs) >= LEAST_JOBS:
            try:
                with attributes_restored(self._context.model):
                    return train_client_batch(self._context, self._trainer, self._findings, jobs)
            except Unsuited as reason:
                self._note_once(str(reason))
        return super().train([_rewound(job) for job in jobs])

    def add_gradients(self, total: PrivateSum, job: Job, guard: Guard) -> None:
        for first in range(0, len(job.indices), self.size):
            part = self._replayable(replace(job, indices=job.indices[first : first + self.size]))
            try:
                with attributes_restored(self._context.model):
                    total.add_clipped(
                        clipped_sum(self._context, self._trainer.losses, self._findings, part, total.clip)
                    )
            except Unsuited as reason:
                self._note_once(str(reason))
                super().add_gradients(total, _rewound(part), guard)

    def _replayable(self, job: Job) -> Job:
        return replace(job, relabel=_RecordedAttack(job.relabel, self._context.device)) if job.relabel else job


class _RecordedAttack:
    """Wraps a simulated data-poisoning attack and records the batches that it returns, to replay them in a retry.

    An attack may keep state, which must not advance twice for one batch.
    """

    def __init__(self, attack: Callable[[Any, Tensor], Any], device: torch.device) -> None:
        self._attack = attack
        self._device = device
        self._results: deque[tuple[Any, Callable[[], None]]] = deque()

    def __call__(self, batch: Any, indices: Tensor) -> Any:
        changed = self._attack(batch, indices)
        self._results.append((cloned(changed), global_generators(self._device)))
        return changed

    def replay(self, batch: Any, indices: Tensor) -> Any:
        """Return the next recorded poisoned batch and restore the random state after it. With none left, poison it."""
        if not self._results:
            return self._attack(batch, indices)
        changed, restore_generators = self._results.popleft()
        restore_generators()
        return changed


def _rewound(job: Job) -> Job:
    """Return a training job for a retry, in which any simulated attack replays the batches that it already poisoned."""
    return replace(job, relabel=job.relabel.replay) if isinstance(job.relabel, _RecordedAttack) else job
