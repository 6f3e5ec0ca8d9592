"""Sampling training slices from prepared volumes, and segmenting whole volumes with a model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, interpolate

from umbel.common.storage.spill import SpilledArray
from umbel.tasks.segmentation.sam import class_scores

_LABELLED_SHARE = 2 / 3  # the chance that a training sample is centred on a slice that has labels
_PIXELS_AT_ONCE = 8 * 224**2
_OVERLAY_SIDE = 320


@dataclass(frozen=True)
class Volume:
    """One case, normalised and ready for training. Its pixels and class labels stay on disk until they are sampled."""

    name: str
    pixels: SpilledArray  # slice, colour, row, column
    labels: SpilledArray
    labelled: NDArray[np.int64]  # the slices that hold more than background
    present: tuple[int, ...]  # the classes that occur, apart from the background


def sample(volume: Volume, *, count: int, size: int, augment: bool) -> tuple[Tensor, Tensor]:
    """Draw a training sample: the pixels and labels of up to `count` neighbouring slices, resized to `size`."""
    depth = len(volume.pixels)
    places = volume.labelled if len(volume.labelled) and torch.rand(()) < _LABELLED_SHARE else range(depth)
    first = max(0, min(int(places[int(torch.randint(len(places), ()))]) - count // 2, depth - count))
    pixels = _resized(volume.pixels[first : first + count], size)
    labels = torch.from_numpy(volume.labels[first : first + count].astype(np.float32))[:, None]
    labels = interpolate(labels, size, mode="nearest-exact")
    if augment:
        pixels, labels = _distorted(pixels, labels)
    return pixels, labels[:, 0].long()


def scores_by_part(model: nn.Module, pixels: SpilledArray | NDArray[Any], size: int) -> Iterator[tuple[slice, Tensor]]:
    """Run the model over a volume a few slices at a time. Yield each range of slices and its full-resolution logits."""
    step = max(1, _PIXELS_AT_ONCE // size**2)
    device = next(model.parameters()).device
    for rows in (slice(first, first + step) for first in range(0, len(pixels), step)):
        yield rows, class_scores(model, _resized(pixels[rows], size).to(device), pixels.shape[2:])


def segment(model: nn.Module, pixels: SpilledArray | NDArray[Any], size: int, dtype: type) -> NDArray[Any]:
    parts = scores_by_part(model, pixels, size)
    return np.concatenate([scores.argmax(1).cpu().numpy().astype(dtype) for _, scores in parts])


def thumbnail(volume: Volume, classes: int) -> Image.Image:
    """Return an image of the volume's middle labelled slice, tinted with its true mask."""
    pixels, truth = _middle(volume)
    return Image.fromarray(_tinted(pixels, truth, classes))


def overlay(model: nn.Module, volume: Volume, size: int, classes: int) -> Image.Image:
    """Draw the volume's middle labelled slice three times in a row: plain, with the true mask, and as predicted."""
    pixels, truth = _middle(volume)
    masks = (0 * truth, truth, segment(model, pixels, size, int)[0])
    image = Image.fromarray(np.concatenate([_tinted(pixels, mask, classes) for mask in masks], axis=1))
    scale = _OVERLAY_SIDE / max(truth.shape)
    return image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)), Image.Resampling.NEAREST)


def _middle(volume: Volume) -> tuple[NDArray[Any], NDArray[Any]]:
    middle = volume.labelled[len(volume.labelled) // 2] if len(volume.labelled) else len(volume.pixels) // 2
    return volume.pixels[middle : middle + 1], volume.labels[middle : middle + 1][0].astype(int)


def _tinted(pixels: NDArray[Any], mask: NDArray[Any], classes: int) -> NDArray[np.uint8]:
    from matplotlib import colormaps

    shown = pixels[0] if pixels.shape[1] == 3 else pixels[0, :1]
    bare = np.broadcast_to(shown.transpose(1, 2, 0), (*mask.shape, 3))
    tint = 0.4 * bare + 0.6 * colormaps["tab10"]((mask - 1) % 10)[..., :3]
    return (255 * np.where(((mask > 0) & (mask <= classes))[..., None], tint, bare)).astype(np.uint8)


def _resized(pixels: NDArray[Any], size: int) -> Tensor:
    resized = interpolate(torch.from_numpy(pixels).float(), size, mode="bilinear", antialias=True)
    return resized.expand(-1, 3, -1, -1) if resized.shape[1] == 1 else resized


def _distorted(pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Augment slices with a small random rotation, zoom, shift and contrast. Never mirror, as sides may be classes."""
    turn, zoom, across, down, contrast = (2 * torch.rand(5) - 1).tolist()
    cosine, sine = ((1 + 0.1 * zoom) * wave(math.radians(15) * turn) for wave in (math.cos, math.sin))
    matrix = torch.tensor([[cosine, -sine, 0.1 * across], [sine, cosine, 0.1 * down]]).expand(len(pixels), 2, 3)
    grid = affine_grid(matrix, list(pixels.shape), align_corners=False)
    pixels = grid_sample(pixels, grid, align_corners=False).clamp(0, 1).pow(1.3**contrast)
    return pixels, grid_sample(labels, grid, mode="nearest", align_corners=False)
