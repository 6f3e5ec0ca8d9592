"""Training batches from a data loader that the user supplies through `Task.build_loader`.

The loader is built anew in each round and advanced to where one long training script would be by then, so a site stores
none of its state. For a `DataLoader` over a map-style data set, advancing costs only the sampler's time.
"""

import itertools
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
    default_convert,
)

from umbel.common.errors import Unsupported, UsageError
from umbel.common.seeding import Part, seeded_globals
from umbel.tasks.base import Task
from umbel.tasks.splits.subset import subset
from umbel.training.batches import Draw, Feed, grouped

MAX_COUNTED = 1_000_000  # batches in an epoch of a loader that has no length
_TORCH_SAMPLERS = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_END = object()


class OwnLoader(Feed):
    """Supplies one round's training batches from the data loader that the user's `Task.build_loader` returns."""

    @cached_property
    def epoch_steps(self) -> int:
        batches = self._length
        if batches is None:
            batches = sum(1 for _ in itertools.islice(self._epoch(self._build(), 0), MAX_COUNTED + 1))
            if batches > MAX_COUNTED:
                raise Unsupported(
                    f"{self._method} gives over {MAX_COUNTED:,} batches, or no end. Set train.steps.",
                    code="endless-loader",
                )
        return -(-self._require_some(batches) // self._config.accumulate)

    def steps(self, count: int) -> Iterator[list[Draw]]:
        loader = self._loader
        past = (self._job.round - 1) * count
        length = None if self._length is None and self._config.steps else self.epoch_steps
        epoch = 0
        while True:
            if length and not _remembers(loader):
                passed, past = divmod(past, length)
                epoch += passed
            length = 0
            for draws in grouped(self._epoch(loader, epoch), self._config.accumulate):
                length += 1
                if past:
                    past -= 1
                else:
                    yield draws
            self._require_some(length)
            epoch += 1
            loader = self._build() if isinstance(loader, Iterator) else loader

    def _gather(self, key: Any) -> Any:
        loader = self._loader
        if not _is_indexed(loader):
            return key
        dataset = loader.dataset
        if loader.batch_sampler is None:
            return loader.collate_fn(dataset[key])
        many = getattr(dataset, "__getitems__", None)
        return loader.collate_fn(many(key) if many else [dataset[index] for index in key])

    def _indices(self, draw: Draw) -> Tensor:
        return torch.from_numpy(self._job.indices)[torch.as_tensor(draw.key).reshape(-1)]

    @property
    def workers(self) -> int:
        """The number of processes that Umbel starts to load ahead. A streaming loader runs its own, so it gets none."""
        return (self._config.workers or self._loader.num_workers) if _is_indexed(self._loader) else 0

    @cached_property
    def _loader(self) -> Any:
        return self._build()

    @property
    def _method(self) -> str:
        return f"{type(self._context.task).__name__}.build_loader"

    @property
    def _length(self) -> int | None:
        """The number of batches in an epoch, or None if the loader has no length."""
        try:
            return len(self._loader) if isinstance(self._loader, Sized) else None
        except TypeError:  # a DataLoader of a stream
            return None

    def _build(self) -> Any:
        task = self._context.task
        data = subset(self._job.data, self._job.indices)
        with self._seeded_by("loader"):
            loader = task.build_loader(data, self._config.batch_size)
        if not isinstance(loader, Iterable):
            raise Unsupported(
                f"{self._method} must return a DataLoader, or something else that yields batches.",
                code="wrong-return-type",
            )
        self._shows_examples = _is_indexed(loader) and cast(Any, loader).dataset is data.examples
        if data.weights is not None and self._config.accumulate > 1 and not self._shows_examples:
            raise Unsupported(
                f"Accumulated batches count by their examples' weights, and {self._method} hides which examples a "
                "batch holds. Return a DataLoader of data.examples itself, or set train.accumulate=1.",
                code="weights-need-batches",
            )
        if self._job.relabel and not self._shows_examples:
            raise Unsupported(
                f"The attack must know which examples a batch holds, and {self._method} hides that. Return a "
                "DataLoader of data.examples itself, or choose an attack on the update.",
                code="attack-needs-batches",
            )
        collates = isinstance(loader, DataLoader) and loader.collate_fn not in (default_collate, default_convert)
        if collates and type(task).batch is Task.batch:
            raise Unsupported(
                f"{self._method} has a collate_fn of its own, and evaluation would not use it. Write `batch` too: "
                "return collate([examples[index] for index in indices.tolist()]).",
                code="loader-collates-alone",
            )
        return loader

    def _epoch(self, loader: Any, epoch: int) -> Iterator[Draw]:
        """Yield a `Draw` per batch of an epoch: the indices for a map-style `DataLoader`, or else the batch itself."""
        for part in _parts(loader):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        batched = _is_indexed(loader) and loader.batch_sampler is not None
        is_weighed = self._job.data.weights is not None and self._shows_examples
        with self._seeded_by("epoch", epoch):
            keys = iter(_indices_only(loader) if _is_indexed(loader) else loader)
        for number in itertools.count():
            with self._seeded_by("epoch", epoch, number):
                key = next(keys, _END)
            if key is _END:
                return
            size = len(cast(Sized, key)) if batched else 1
            draw = Draw(key, size, (epoch, number), size)
            yield draw._replace(weight=self._job.data.weight_of(self._indices(draw))) if is_weighed else draw

    def _seeded_by(self, *parts: Part) -> AbstractContextManager[None]:
        return seeded_globals(self._context.config.seed, *self._job.owner, self._purpose, *parts)

    def _require_some(self, count: int) -> int:
        if not count:
            raise UsageError(
                f"{self._method} gives no batch of {len(self._job.indices)} examples. Lower train.batch_size, or "
                "turn drop_last off.",
                code="no-batch",
            )
        return count


class _Echo:
    """A data set in which each example is its own index, for running a sampler without loading any data."""

    def __getitem__(self, index: Any) -> Any:
        return index


def _is_indexed(loader: Any) -> bool:
    """Return whether the loader is an ordinary `DataLoader` over indexed examples, as opposed to a stream."""
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return plain and not isinstance(loader.dataset, IterableDataset)


def _indices_only(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a loader that yields only the indices of `loader`'s batches, and draws the same random numbers."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return DataLoader(cast(Any, _Echo()), None, sampler=sampler, collate_fn=lambda key: key, generator=loader.generator)


def _parts(loader: Any) -> list[Any]:
    """Return the loader, its samplers and its data set: the objects that may have a `set_epoch` method."""
    if not isinstance(loader, DataLoader):
        return [loader]
    inner = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return [loader, loader.batch_sampler, inner, loader.dataset]


def _remembers(loader: Any) -> bool:
    """Return whether a `DataLoader`'s sampler may keep state between epochs, so that no epoch can be skipped."""
    if not _is_indexed(loader):
        return False
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    if type(sampler) in _TORCH_SAMPLERS:
        return getattr(sampler, "generator", None) is not None
    return not (hasattr(sampler, "set_epoch") or isinstance(sampler, list | tuple | range))
