"""Computing a task's evaluation metrics for the model that a process holds in memory."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.common.model.nested import to_device
from umbel.common.seeding import seeded_globals
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.tasks.splits.labels import as_array
from umbel.tasks.splits.partition import Indices


def evaluate(
    context: ModelContext,
    data: Data,
    indices: Indices | None = None,
    *,
    batch_size: int,
    change: Callable[[Any, Tensor], Any] | None = None,
) -> Mapping[str, float]:
    """Return what the task's `evaluate` gives for the model as it stands. No examples give no metrics.

    Args:
        context: The task and the model.
        data: The examples.
        indices: Those of the examples that are scored. None stands for all.
        batch_size: How many are scored at once.
        change: Alters each batch, given its examples' indices, as an attack does to measure its success.
    """
    chosen = torch.arange(len(data)) if indices is None else torch.from_numpy(indices)
    if not len(chosen):
        return {}

    def batches() -> Iterator[tuple[Any, int]]:
        for part in chosen.split(batch_size):
            batch = context.task.batch(data.examples, part, training=False)
            yield to_device(change(batch, part) if change else batch, context.device), len(part)

    context.model.eval()
    with torch.no_grad(), seeded_globals(context.config.seed, "evaluate", device=context.device):
        return context.task.evaluate(context.model, batches())


def are_same_examples(one: Data, its: Indices, other: Data, others: Indices, *, by_name: bool = True) -> bool:
    """Return whether two runs would score the same examples in the same order, as far as their data tells.

    The examples' labels must agree, and with `by_name` also their patients, or else their ids, or else their places.
    """

    def marks(data: Data, indices: Indices) -> list[Any]:
        names = data.ids if data.providers is None else data.providers
        columns = [data.labels, np.arange(len(data)) if names is None else names] if by_name else [data.labels]
        return [len(indices), *(None if column is None else as_array(column)[indices] for column in columns)]

    return all(map(np.array_equal, marks(one, its), marks(other, others)))


def prefixed(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the metrics as plain numbers, under names such as `test_loss` for the prefix "test"."""
    return {f"{prefix}_{name}": float(value) for name, value in metrics.items()}
