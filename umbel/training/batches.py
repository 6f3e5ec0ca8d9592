"""Which examples each step of a job trains on, and loading them."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from umbel.common.config.schema import TrainConfig
from umbel.common.seeding import seeded_globals, torch_generator
from umbel.tasks.context import ModelContext
from umbel.tasks.script import ScriptTask
from umbel.training.job import Job

T = TypeVar("T")


class Draw(NamedTuple):
    """One batch, before it is loaded."""

    key: Any  # what `Feed.load` takes, such as the examples' indices
    size: int  # its weight in the means of the metrics
    place: tuple[int, int]  # its epoch, and its number in that epoch


class Feed:
    """Umbel's own batches: the job's examples in a new order for each epoch, gathered by `Task.batch`."""

    def __init__(
        self, context: ModelContext, config: TrainConfig, job: Job, *, purpose: str, no_lone_example: bool
    ) -> None:
        """With `no_lone_example` a last batch of one joins the batch before it, as BatchNorm needs."""
        self._context = context
        self._config = config
        self._job = job
        self._purpose = purpose
        self._no_lone_example = no_lone_example

    @property
    def workers(self) -> int:
        """How many processes load ahead."""
        return self._config.workers

    @property
    def epoch_steps(self) -> int:
        """The optimiser's steps in one epoch."""
        return -(-len(self._sizes()) // self._config.accumulate)

    def steps(self, count: int) -> Iterator[list[Draw]]:
        """Yield each step's batches without end, for a round of `count` steps. No step spans two epochs."""
        job = self._job
        generator = torch_generator(self._context.config.seed, job.round, *job.owner, self._purpose)
        sizes = self._sizes()
        for epoch in itertools.count():
            order = torch.from_numpy(job.indices)[torch.randperm(len(job.indices), generator=generator)]
            batches = enumerate(zip(order.split(sizes), sizes, strict=True))
            yield from grouped((Draw(*batch, (epoch, number)) for number, batch in batches), self._config.accumulate)

    def load(self, draw: Draw) -> Any:
        with self._seeded(draw):
            batch = self._gather(draw.key)
        return self._job.relabel(batch, draw.key) if self._job.relabel else batch

    @property
    def seeds_each_batch(self) -> bool:
        """Whether a batch has random numbers of its own. A plain task's come in turn with the model's, as released."""
        return isinstance(self._context.task, ScriptTask)

    def _gather(self, indices: Tensor) -> Any:
        return self._context.task.batch(self._job.data.examples, indices, training=True)

    def _seeded(self, draw: Draw) -> AbstractContextManager[None]:
        if not self.seeds_each_batch:
            return nullcontext()
        job = self._job
        return seeded_globals(self._context.config.seed, job.round, *job.owner, self._purpose, *draw.place)

    def _sizes(self) -> list[int]:
        size = self._config.batch_size
        full, rest = divmod(len(self._job.indices), size)
        sizes = [size] * full + [rest] * (rest > 0 or not full)
        if self._no_lone_example and len(sizes) > 1 and sizes[-1] == 1:
            sizes[-2:] = [sizes[-2] + 1]
        return sizes


def grouped(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items. The last may be shorter."""
    rest = iter(items)
    while group := list(itertools.islice(rest, size)):
        yield group
