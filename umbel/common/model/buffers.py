"""Arithmetic on a model's buffers, which may be integer counters or hold infinities and NaN."""

from collections.abc import Sequence

import torch
from torch import Tensor

from umbel.common.model.transfers import map_joined


def buffer_changes(after: Sequence[Tensor], before: Sequence[Tensor]) -> Tensor:
    """Return `after` minus `before` as one flat float64 tensor.

    An unchanged entry counts as zero even where it is NaN or infinite, as in an attention mask.
    """
    return torch.cat([change.reshape(-1) for change in map_joined(_change, after, before)])


def unchanged(new: Tensor, old: Tensor) -> Tensor:
    """Return a mask of the entries in which two values of a buffer are equal, counting NaN as equal to NaN."""
    return (new == old) | (new.isnan() & old.isnan())


def move_buffers(buffers: Sequence[Tensor], changes: Tensor) -> list[Tensor]:
    """Return `buffers` plus the flat `changes`, which are rounded for integer buffers. Each keeps its dtype."""
    return map_joined(_plus, buffers, changes.split([buffer.numel() for buffer in buffers]))


def _change(new: Tensor, old: Tensor) -> Tensor:
    return torch.where(unchanged(new, old), 0, _wide(new) - _wide(old)).double()


def _plus(buffer: Tensor, change: Tensor) -> Tensor:
    return (_wide(buffer) + (change if buffer.is_floating_point() else change.round().long())).to(buffer.dtype)


def _wide(buffer: Tensor) -> Tensor:
    return buffer.double() if buffer.is_floating_point() else buffer.long()
