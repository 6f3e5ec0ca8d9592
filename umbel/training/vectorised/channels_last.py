"""Convolutions and pooling for many jobs at once, in the memory format in which a CPU does them fastest.

vmap's own rules copy each feature map twice, and leave the channels-last format. Here the jobs' channels lie side by
side in one channels-last tensor, as the groups of one convolution, and stay so from layer to layer. Every tensor in
these functions has the jobs as its first dimension.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def conv2d(images: Tensor, weight: Tensor, bias: Tensor | None = None, *, options: dict[str, Any]) -> tuple[Tensor]:
    """Return each job's `F.conv2d` of its own images with its own weight. `options` has the stride and the like."""
    jobs = len(images)
    weight = weight.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    options = options | {"groups": jobs * options.get("groups", 1)}
    maps = nn.functional.conv2d(_side_by_side(images), weight, None if bias is None else bias.flatten(), **options)
    return (_apart(maps, jobs),)


def pool2d(images: Tensor, *, pool: Callable[[Tensor], Tensor]) -> tuple[Tensor]:
    """Return `pool` of each job's images, for a pooling function that treats each channel by itself."""
    return (_apart(pool(_side_by_side(images)), len(images)),)


def _side_by_side(images: Tensor) -> Tensor:
    return images.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


def _apart(maps: Tensor, jobs: int) -> Tensor:
    return maps.unflatten(1, (jobs, -1)).transpose(0, 1)
