"""Moving pixels, labels and predictions between a scan's own grid and the study's spacing, a few slices at a time.

The two grids span the same box, so a voxel's centre lies at (index + 0.5) / side along each axis of both.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate


def shape_at(shape: Sequence[int], own: Sequence[float] | None, spacing: Sequence[float] | None) -> tuple[int, ...]:
    """Return the shape that a grid with the spacing `own` has at `spacing`, or `shape` itself if either is unknown.

    A `spacing` of two numbers is that within the slices, whose number then stays.
    """
    if own is None or spacing is None:
        return tuple(shape)
    wanted = (own[0], *spacing)[-3:]
    sides = zip(shape, own, wanted, strict=True)
    return tuple(1 if side == 1 else max(1, round(side * ours / theirs)) for side, ours, theirs in sides)


def resampled_pixels(pixels: NDArray[np.float16], shape: tuple[int, ...]) -> NDArray[np.float16]:
    """Interpolate pixels (slice, colour, row, column) linearly to the grid `shape`, smoothing an axis that shrinks."""
    pixels = _each_plane_resized(pixels, shape[1:])
    across = _each_plane_resized(pixels.swapaxes(0, 2), (shape[0], shape[2]))
    return across.swapaxes(0, 2)


def resampled_labels(labels: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Give each voxel of the grid `shape` the label that lies at its centre."""
    places = [(2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(labels.shape, shape, strict=True)]
    return labels[np.ix_(*places)]


def likeliest_classes(chances: Iterator[Tensor], depth: int, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    """Interpolate a volume's class probabilities to the grid `shape`, and return each voxel's likeliest class.

    `chances` yields the volume's `depth` slices in order, each as (class, row, column). Only two are held at a time.
    """
    classes: NDArray[Any] = np.empty(shape, dtype)
    lower = upper = next(chances)
    reached = 0  # the number of the slice in `upper`
    for number in range(shape[0]):
        place = min(max((number + 0.5) * depth / shape[0] - 0.5, 0), depth - 1)
        while reached < place:
            lower, upper, reached = upper, next(chances), reached + 1
        between = torch.lerp(upper, lower, reached - place)
        classes[number] = interpolate(between[None], shape[1:], mode="bilinear")[0].max(0).indices.cpu().numpy()
    return classes


def _each_plane_resized(planes: NDArray[np.float16], size: tuple[int, ...]) -> NDArray[np.float16]:
    if planes.shape[2:] == size:
        return planes
    resized = np.empty((*planes.shape[:2], *size), np.float16)
    for number, plane in enumerate(planes):
        values = torch.from_numpy(plane[None].astype(np.float32))
        resized[number] = interpolate(values, size, mode="bilinear", antialias=True)[0].numpy()
    return resized
