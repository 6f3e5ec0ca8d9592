"""Loading a job's batches ahead of its steps, in forked processes, with the same result as without them."""

import itertools
import logging
import pickle
from collections.abc import Generator, Iterable, Iterator
from functools import cache
from typing import Any, cast

import torch
from torch.utils.data import DataLoader

from umbel.common.seeding import watching_draws
from umbel.common.storage.streams import pickled
from umbel.training.batches import Draw, Feed

logger = logging.getLogger(__name__)


def loaded(feed: Feed, steps: Iterable[list[Draw]]) -> Generator[list[tuple[Any, int]], None, None]:
    """Yield each step's batches, with their sizes. Closing the generator ends the workers."""
    if not feed.workers:
        for draws in steps:
            yield [(feed.load(draw), draw.size) for draw in draws]
        return
    steps, planned = itertools.tee(steps)
    ahead = _ahead(feed, itertools.chain.from_iterable(planned))
    try:
        for draws in steps:
            ready = [next(ahead, None) for _ in draws]
            pairs = zip(draws, ready, strict=True)
            yield [(pickle.loads(raw) if raw else feed.load(draw), draw.size) for draw, raw in pairs]
    finally:
        ahead.close()


class _Batches:
    """What a worker loads from: a batch for each draw, or nothing if it took numbers from the model's generators."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __getitem__(self, draw: Draw) -> bytes:
        with watching_draws() as drew:
            batch = self._feed.load(draw)
        # A queue would hang on a batch that can't be pickled, and would put tensors in the scarce shared memory.
        return b"" if drew() else pickled(batch)


def _ahead(feed: Feed, draws: Iterator[Draw]) -> Generator[bytes, None, None]:
    """Yield pickled batches, up to the first that only the training process itself can load."""
    loader = DataLoader(
        cast(Any, _Batches(feed)),
        batch_size=None,
        sampler=draws,
        num_workers=feed.workers,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # so that it draws nothing from the global one
    )
    for raw in loader:
        if not raw:
            _warn_once(
                "train.workers is not used, since the task's batches draw random numbers in turn with the model. "
                "Subclass umbel.ScriptTask, which seeds each batch by itself."
            )
            return
        yield raw


_warn_once = cache(logger.warning)
