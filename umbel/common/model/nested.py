"""Reaching the tensors of a batch, however it nests them. Every container keeps its type."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a nested batch with `change` applied to each leaf: each item that is not itself a container.

    A dataclass of unchanged leaves is not copied, so that what a task caches on it lasts beyond the batch.
    """
    if isinstance(batch, Tensor | PackedSequence):
        return change(batch)
    if isinstance(batch, list | tuple):
        items = [map_leaves(item, change) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch) if _copies_its_items(batch) else copy.deepcopy(batch)
        for key, value in batch.items():
            changed[key] = map_leaves(value, change)
        return changed
    if isinstance(batch, Mapping):  # there is no telling how a read-only one is built
        entries = {key: map_leaves(value, change) for key, value in batch.items()}
        return batch if all(entries[key] is value for key, value in batch.items()) else entries
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type) and not hasattr(batch, "to"):
        fields = {field.name: map_leaves(getattr(batch, field.name), change) for field in dataclasses.fields(batch)}
        if all(value is getattr(batch, name) for name, value in fields.items()):
            return batch
        instance = copy.copy(batch)
        for name, value in fields.items():
            object.__setattr__(instance, name, value)
        return instance
    if isinstance(batch, SimpleNamespace):
        return type(batch)(**map_leaves(vars(batch), change))
    return change(batch)


def leaves_of(batch: Any) -> list[Tensor]:
    """Return the tensors of a batch, in order."""
    leaves: list[Any] = []
    map_leaves(batch, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def with_leaves(batch: Any, tensors: Iterable[Tensor]) -> Any:
    """Return a copy of a nested batch in which `tensors`, in order, replace the batch's own tensors."""
    rest = iter(tensors)
    return map_leaves(batch, lambda leaf: next(rest) if isinstance(leaf, Tensor) else leaf)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch to `device`. An object of another kind is moved by its own `to` method, if it has one."""

    def move(value: Any) -> Any:
        if device.type == "cuda" and isinstance(value, Tensor) and not value.is_pinned():
            return value.to(device, non_blocking=True)  # it is read at once, and the GPU's queue is not waited for
        moved = value.to(device) if callable(getattr(value, "to", None)) else None
        return value if moved is None else moved

    return map_leaves(batch, move)


def cloned(batch: Any) -> Any:
    """Return a copy of a batch that a loss may change in place, as `batch.pop("labels")` does."""
    return map_leaves(batch, lambda value: value.clone() if isinstance(value, Tensor) else value)


def _copies_its_items(mapping: Any) -> bool:
    """Return whether a shallow copy of `mapping` can be changed without changing the original."""
    return isinstance(mapping, dict) or hasattr(type(mapping), "__copy__")
