"""Arithmetic on a model's buffers, which may be integer counters or hold infinities and NaN."""

from collections.abc import Sequence

import torch
from torch import Tensor


def buffer_changes(after: Sequence[Tensor], before: Sequence[Tensor]) -> Tensor:
    """Return `after` minus `before` as one flat float64 tensor.

    An unchanged entry counts as zero even where it is NaN or infinite, as in an attention mask.
    """
    pairs = zip(after, before, strict=True)
    changes = [torch.where(unchanged(new, old), 0, _wide(new) - _wide(old)) for new, old in pairs]
    return torch.cat([change.double().reshape(-1) for change in changes])


def unchanged(new: Tensor, old: Tensor) -> Tensor:
    """Return a mask of the entries in which two values of a buffer are equal, counting NaN as equal to NaN."""
    return (new == old) | (new.isnan() & old.isnan())


def move_buffers(buffers: Sequence[Tensor], changes: Tensor) -> list[Tensor]:
    """Return `buffers` plus the flat `changes`, which are rounded for integer buffers. Each keeps its dtype."""
    moved = []
    for buffer, change in zip(buffers, changes.split([buffer.numel() for buffer in buffers]), strict=True):
        change = change if buffer.is_floating_point() else change.round().long()
        moved.append((_wide(buffer) + change.view(buffer.shape)).to(buffer.dtype))
    return moved


def _wide(buffer: Tensor) -> Tensor:
    return buffer.double() if buffer.is_floating_point() else buffer.long()
