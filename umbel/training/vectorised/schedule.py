"""Which jobs of a stack take their next step together: those whose batches have the same shapes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from umbel.common.model.nested import leaves_of, map_leaves, to_device
from umbel.common.model.schedule import learning_rate
from umbel.tasks.base import Task
from umbel.tasks.context import ModelContext
from umbel.training.batches import Draw, Feed
from umbel.training.job import Job
from umbel.training.vectorised.passes import Batches
from umbel.training.vectorised.rows import Rows


class Turn(NamedTuple):
    """One step of some jobs."""

    rows: Rows
    batches: Batches
    size: int  # of each one's batch
    numbers: list[int]  # of each one's step
    rates: list[float]


class Schedule:
    """The jobs need not keep in step. One that has come to a short batch waits until others have one as short."""

    def __init__(
        self,
        context: ModelContext,
        jobs: Sequence[Job],
        feeds: Sequence[tuple[Feed, int]],
        drawing: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        """`drawing(row)` is entered to load a batch of that job."""
        self._context = context
        self._jobs = jobs
        self._feeds = [feed for feed, _ in feeds]
        self._steps = [steps for _, steps in feeds]
        self._draws = [
            [draw for (draw,) in itertools.islice(feed.steps(steps), len(job.steps_of(steps)))]
            for job, (feed, steps) in zip(jobs, feeds, strict=True)
        ]
        self._drawing = drawing
        self._at_once = gathers_rows(context.task, jobs[0].data.examples) and not any(job.relabel for job in jobs)
        self.examples = [sum(draw.size for draw in draws) for draws in self._draws]  # that each job trains on

    def __iter__(self) -> Iterator[Turn]:
        train = self._context.config.train
        taken = [0] * len(self._jobs)
        waiting: dict[Hashable, dict[int, Any]] = defaultdict(dict)  # by form, each job's next batch
        ready: Sequence[int] = range(len(self._jobs))
        while True:
            for row in ready:
                if taken[row] < len(self._draws[row]):
                    form, batch = self._load(row, self._draws[row][taken[row]])
                    waiting[form][row] = batch
            if not waiting:
                return
            batches = waiting.pop(max(waiting, key=lambda form: len(waiting[form])))
            ready = sorted(batches)
            numbers = [taken[row] for row in ready]
            rates = [
                learning_rate(train, round_number=self._jobs[row].round, step=taken[row], steps=self._steps[row])
                for row in ready
            ]
            size = self._draws[ready[0]][numbers[0]].size
            stacked = self._stack([batches[row] for row in ready], size)
            yield Turn(Rows(ready, self._context.device), stacked, size, numbers, rates)
            for row in ready:
                taken[row] += 1

    def _load(self, row: int, draw: Draw) -> tuple[Hashable, Any]:
        """Return the batch's form and the batch, or only its indices if all the jobs' are gathered in one call."""
        if self._at_once:
            return draw.size, draw.key
        with self._drawing(row):
            batch = self._feeds[row].load(draw)
        return (draw.size, form_of(batch)), batch

    def _stack(self, batches: Sequence[Any], size: int) -> Batches:
        context = self._context
        if self._at_once:
            template = context.task.batch(self._jobs[0].data.examples, torch.cat(list(batches)), training=True)
            tensors = [each.unflatten(0, (len(batches), size)) for each in leaves_of(template)]
        else:
            template = batches[0]
            tensors = list(map(torch.stack, zip(*map(leaves_of, batches), strict=True)))
        return Batches(template, to_device(tensors, context.device))


def form_of(batch: Any) -> Hashable:
    """Return something that is equal for two batches only if they differ in nothing but their tensors' values."""
    leaves: list[Hashable] = []

    def note(leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            leaves.append((leaf.shape, leaf.dtype))
        else:
            leaves.append(repr(leaf) if leaf is None or isinstance(leaf, int | float | str) else id(leaf))

    return repr(map_leaves(batch, note)), *leaves


def gathers_rows(task: Task, examples: Any) -> bool:
    """Return whether one call of `Task.batch` for several jobs is known to give each one's batch, end to end."""
    return task.stackable() or (type(task).batch is Task.batch and type(examples) is TensorDataset)
