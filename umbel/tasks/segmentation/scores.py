"""Scoring a predicted mask against the true one: each class's Dice and 95% Hausdorff distance."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

METRICS = ("dice", "hd95")


def class_scores(found: NDArray[Any], truth: NDArray[Any], classes: int, spacing: Sequence[float]) -> NDArray[Any]:
    """Return a row of `METRICS` for each class but the background. A class that neither mask has gets NaN.

    Voxels whose truth is above `classes` are void, and count for no class. A class that only one mask has gets the
    scan's diagonal as its distance, since leaving it out would reward a model for missing it.
    """
    axes = [axis for axis, side in enumerate(truth.shape) if side > 1] or [0]  # a single slice has only an outline
    shape, spacing = [truth.shape[axis] for axis in axes], [spacing[axis] for axis in axes]
    found, truth = np.where(truth > classes, truth, found).reshape(shape), truth.reshape(shape)
    scores = np.full((classes, len(METRICS)), np.nan)
    boxes = zip(ndimage.find_objects(found, classes), ndimage.find_objects(truth, classes), strict=True)
    for index, (ours, theirs) in enumerate(boxes):
        if ours and theirs:
            box = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(ours, theirs, strict=True))
            first, second = found[box] == index + 1, truth[box] == index + 1
            dice = 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))
            first, second = _surface(first), _surface(second)
            scores[index] = dice, max(_reach(first, second, spacing), _reach(second, first, spacing))
        elif ours or theirs:
            scores[index] = 0, math.hypot(*np.multiply(shape, spacing))
    return scores


def _surface(inside: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return inside & ~ndimage.binary_erosion(inside)


def _reach(surface: NDArray[np.bool_], other: NDArray[np.bool_], spacing: Sequence[float]) -> float:
    """Return the distance from the `other` surface within which 95% of a surface's voxels lie."""
    # SciPy's own distances would take 32 more bytes for each voxel of the box, so only the surface's are computed.
    nearest = ndimage.distance_transform_edt(~other, spacing, return_distances=False, return_indices=True)
    squares = np.zeros(np.count_nonzero(surface))
    places: tuple[NDArray[np.int32], ...] = np.indices(surface.shape, np.int32, sparse=True)
    for own, theirs, step in zip(places, nearest, spacing, strict=True):
        theirs -= own
        squares += np.square(theirs[surface] * step)
    return float(np.percentile(np.sqrt(squares), 95))
