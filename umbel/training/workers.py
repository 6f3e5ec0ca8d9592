"""Loading a job's batches ahead of its steps in forked processes, for `train.workers`."""

import itertools
import pickle
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, cast

import torch
from torch.utils.data import DataLoader

from umbel.common.storage.streams import pickled
from umbel.training.batches import Draw, Feed


def loaded(feed: Feed, steps: Iterable[list[Draw]]) -> Generator[list[tuple[Any, int]], None, None]:
    """Yield each step's loaded batches, each with its weight. Closing the generator ends any loader processes."""
    if not feed.workers:
        for draws in steps:
            yield [(feed.load(draw), draw.weight) for draw in draws]
        return
    steps, planned = itertools.tee(steps)
    with closing(_prefetched(feed, itertools.chain.from_iterable(planned))) as batches:
        for draws in steps:
            yield [(feed.attacked(next(batches), draw), draw.weight) for draw in draws]


class _PickledBatches:
    """A data set for `DataLoader` workers: indexing it with a batch's description loads that batch and pickles it."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __getitem__(self, draw: Draw) -> bytes:
        # A queue would hang on a batch that can't be pickled, and would put tensors in the scarce shared memory.
        return pickled(self._feed.load_clean(draw))


def _prefetched(feed: Feed, draws: Iterator[Draw]) -> Generator[Any, None, None]:
    """Load and yield the batches that `draws` identify, in order, while subprocesses prefetch the following ones."""
    loader = DataLoader(
        cast(Any, _PickledBatches(feed)),
        batch_size=None,
        sampler=draws,
        num_workers=feed.workers,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # so that the loader draws nothing from the global generator
    )
    for raw in loader:
        yield pickle.loads(raw)
