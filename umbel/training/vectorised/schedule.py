"""Choosing which sites take their next training step together under vmap: those whose batches have the same shapes."""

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
from umbel.training.vectorised.findings import Unsuited, users_code
from umbel.training.vectorised.passes import Batches
from umbel.training.vectorised.rows import Rows


class StepGroup(NamedTuple):
    """One training step that several jobs take together, with each job's batch, step number and learning rate."""

    rows: Rows
    batches: Batches
    weights: list[int]  # the total weight of each job's batch
    numbers: list[int]
    rates: list[float]


class Schedule:
    """Iterates over several sites' training steps, in groups whose batches have equal shapes, as vmap requires.

    The sites need not keep in step. The largest group goes first, so a site that has come to a short batch waits, and
    can share a pass with others whose batch is as short.
    """

    def __init__(
        self,
        context: ModelContext,
        jobs: Sequence[Job],
        feeds: Sequence[tuple[Feed, int]],
        drawing: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        """Plan the batches of each training job, given its source of batches and its number of steps in `feeds`.

        `drawing(index)` gives the context, with that job's random state, in which its batches are loaded.
        """
        self._context = context
        self._jobs = jobs
        self._feeds = [feed for feed, _ in feeds]
        self._draws = [
            [draw for (draw,) in itertools.islice(feed.steps(steps), len(job.steps_of(steps)))]
            for job, (feed, steps) in zip(jobs, feeds, strict=True)
        ]
        self._own_generators = drawing
        are_plain = all(job.data is jobs[0].data and not job.relabel for job in jobs)
        self._at_once = are_plain and gathers_rows(context.task, jobs[0].data.examples)
        self.examples = [sum(draw.size for draw in draws) for draws in self._draws]  # each job's total for the round
        self.weights = [sum(draw.weight for draw in draws) for draws in self._draws]
        train = context.config.train
        self.rates = [  # the learning rate of each job's every step
            [learning_rate(train, round_number=job.round, step=step, steps=steps) for step in range(len(draws))]
            for job, (_, steps), draws in zip(jobs, feeds, self._draws, strict=True)
        ]

    def __iter__(self) -> Iterator[StepGroup]:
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
            rates = [self.rates[row][taken[row]] for row in ready]
            size = self._draws[ready[0]][numbers[0]].size
            stacked = self._joined([batches[row] for row in ready], size)
            weights = [self._draws[row][taken[row]].weight for row in ready]
            yield StepGroup(Rows(ready, self._context.device), stacked, weights, numbers, rates)
            for row in ready:
                taken[row] += 1

    def _load(self, row: int, draw: Draw) -> tuple[Hashable, Any]:
        """Load one site's next batch, and return it after a key that is equal for batches that can be stacked.

        If one call of `Task.batch` will load several sites' batches later, return the examples' indices as the batch.
        """
        if self._at_once:
            return draw.size, draw.key
        with self._own_generators(row), users_code():
            batch = self._feeds[row].load(draw)
        return (draw.size, form_of(batch)), batch

    def _joined(self, batches: Sequence[Any], size: int) -> Batches:
        context = self._context
        if self._at_once:
            with users_code():
                template = context.task.batch(self._jobs[0].data.examples, torch.cat(list(batches)), training=True)
            require_row_for_each(template, len(batches) * size)
            tensors = [each.unflatten(0, (len(batches), size)) for each in leaves_of(template)]
        else:
            template = batches[0]
            tensors = list(map(torch.stack, zip(*map(leaves_of, batches), strict=True)))
        return Batches(template, to_device(tensors, context.device))


def form_of(batch: Any) -> Hashable:
    """Return a key that is equal for two batches only if they differ in nothing but their tensors' values."""
    leaves: list[Hashable] = []

    def note(leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            leaves.append((leaf.shape, leaf.dtype))
        else:
            leaves.append(repr(leaf) if leaf is None or isinstance(leaf, int | float | str) else id(leaf))

    return repr(map_leaves(batch, note)), *leaves


def require_row_for_each(batch: Any, examples: int) -> None:
    """Raise `Unsuited` unless every tensor of several joined batches has a row for each of their `examples`."""
    if any(each.shape[:1] != (examples,) for each in leaves_of(batch)):
        raise Unsuited("a batch holds a tensor that has no row for each example")


def gathers_rows(task: Task, examples: Any) -> bool:
    """Return whether one call of `Task.batch` on several batches' joined indices gives those batches, concatenated."""
    return task.stackable() or (type(task).batch is Task.batch and type(examples) is TensorDataset)
