"""Choosing the examples of each training step, and loading them as batches."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from umbel.common.config.schema import TrainConfig
from umbel.common.seeding import seeded_globals, torch_generator
from umbel.tasks.context import ModelContext
from umbel.training.job import Job

T = TypeVar("T")


class Draw(NamedTuple):
    """Identifies one training batch before it is loaded, usually by its examples' indices."""

    key: Any  # what `Feed.load` takes, such as the examples' indices
    size: int  # its number of examples
    place: tuple[int, int]  # its epoch, and its number in that epoch
    weight: int  # its examples' total weight, by which it counts in a mean over batches


class Feed:
    """A job's source of training batches: its examples, shuffled for each epoch and gathered by `Task.batch`."""

    def __init__(
        self, context: ModelContext, config: TrainConfig, job: Job, *, purpose: str, no_lone_example: bool
    ) -> None:
        """Set up the batches for one training job. `purpose` enters the seed, so that each use shuffles differently.

        With `no_lone_example` a last batch of one example joins the batch before it, as BatchNorm needs.
        """
        self._context = context
        self._config = config
        self._job = job
        self._purpose = purpose
        self._no_lone_example = no_lone_example

    @property
    def workers(self) -> int:
        """The number of processes that load batches ahead of the training steps."""
        return self._config.workers

    @property
    def epoch_steps(self) -> int:
        """The number of optimiser steps in one epoch."""
        return -(-len(self._sizes()) // self._config.accumulate)

    def steps(self, count: int) -> Iterator[list[Draw]]:
        """Yield, without end, the batches to load for each optimiser step: several if gradients accumulate.

        No step spans two epochs. `count` is the steps per round, by which a user's own loader skips earlier rounds.
        """
        job = self._job
        generator = torch_generator(self._context.config.seed, job.round, *job.owner, self._purpose)
        sizes = self._sizes()
        for epoch in itertools.count():
            order = torch.from_numpy(job.indices)[torch.randperm(len(job.indices), generator=generator)]
            draws = (
                Draw(indices, size, (epoch, number), job.data.weight_of(indices))
                for number, (indices, size) in enumerate(zip(order.split(sizes), sizes, strict=True))
            )
            yield from grouped(draws, self._config.accumulate)

    def load(self, draw: Draw) -> Any:
        """Load a training batch, and poison it if this site is a simulated attacker."""
        return self.attacked(self.load_clean(draw), draw)

    def load_clean(self, draw: Draw) -> Any:
        """Load a training batch without any simulated data poisoning. This is safe in a data-loading subprocess."""
        with self._seeded(draw):
            return self._gather(draw.key)

    def attacked(self, batch: Any, draw: Draw) -> Any:
        """Return the batch, poisoned if this site is a simulated attacker.

        An attack can keep state, so call this in the training process and never in a data-loading subprocess.
        """
        return self._job.relabel(batch, self._indices(draw)) if self._job.relabel else batch

    def _indices(self, draw: Draw) -> Tensor:
        return draw.key

    def _gather(self, indices: Tensor) -> Any:
        return self._context.task.batch(self._job.data.examples, indices, training=True)

    def _seeded(self, draw: Draw) -> AbstractContextManager[None]:
        """Return a context that seeds the global random generators for loading one batch, if batches get own seeds.

        Otherwise the context does nothing, and data augmentation draws from the same random stream as the model.
        """
        if not (self._context.task.seeds_each_batch or self._context.overridden_hooks or self._config.workers):
            return nullcontext()
        job = self._job
        return seeded_globals(self._context.config.seed, job.round, *job.owner, self._purpose, *draw.place)

    def _sizes(self) -> list[int]:
        size = self._config.batch_size
        full, rest = divmod(len(self._job.indices), size)
        sizes = [size] * full
        if rest or not full:
            sizes.append(rest)
        if self._no_lone_example and len(sizes) > 1 and sizes[-1] == 1:
            sizes[-2:] = [sizes[-2] + 1]
        return sizes


def grouped(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items. The last may be shorter."""
    rest = iter(items)
    while group := list(itertools.islice(rest, size)):
        yield group
