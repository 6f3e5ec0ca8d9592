"""Handling many tensors at once, since on a GPU each operation costs a launch or a wait, however small it is."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from umbel.common.model.nested import to_device

HOST = torch.device("cpu")


def map_joined(operation: Callable[..., Tensor], tensors: Sequence[Tensor], *others: Sequence[Tensor]) -> list[Tensor]:
    """Apply an elementwise `operation` to each of `tensors` and its partners in `others`, in one call for each dtype.

    The operation gets flat copies. Its results have the shapes of `tensors`, and those of one call share their memory.
    """
    results = list(tensors)
    for positions in _by_kind(tensors, *others):
        joined = [torch.cat([each[n].detach().reshape(-1) for n in positions]) for each in (tensors, *others)]
        parts = operation(*joined).split_with_sizes([tensors[n].numel() for n in positions])
        for position, part in zip(positions, parts, strict=True):
            results[position] = part.view(tensors[position].shape)
    return results


def copied(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return detached copies of `tensors` on `device`, which travel in one piece for each dtype."""
    return map_joined(lambda flat: to_device(flat, device), tensors)


def moved(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return `tensors` themselves if all are on `device`, and otherwise copies that are."""
    return list(tensors) if all(tensor.device == device for tensor in tensors) else copied(tensors, device)


def copy_into(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copy each of `values` into its target, with one operation for all the targets of one dtype on a GPU."""
    if all(target.is_cpu for target in targets):  # grouping them would take longer than a small model's copies
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)
        return
    for positions in _by_kind(targets, values):
        group = [targets[position] for position in positions]
        torch._foreach_copy_(group, moved([values[position] for position in positions], group[0].device))


def _by_kind(*sequences: Sequence[Tensor]) -> list[list[int]]:
    """Group the positions at which the `sequences` have the same devices and dtypes."""
    groups = defaultdict(list)
    for position, tensors in enumerate(zip(*sequences, strict=True)):
        groups[tuple((tensor.device, tensor.dtype) for tensor in tensors)].append(position)
    return list(groups.values())
