"""A case as it is held for training, and the random distortions and the images that are made of it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from umbel.common.storage.spill import SpilledArray

Pixels = SpilledArray | NDArray[Any]  # slice, colour, row, column
_OVERLAY_SIDE = 320


@dataclass(frozen=True, kw_only=True)
class Volume:
    """One case, normalised and ready for training. Its pixels and class labels stay on disk until they are sampled.

    Attributes:
        pixels, labels: The case on the grid that the model trains on.
        truth: The labels on the scan's own grid, on which predictions are scored.
        spacing: The size of a voxel of `truth` in millimetres, or ones if the file doesn't say.
        labelled: The slices of `labels` that hold more than background.
        centres: For each class that `labels` holds, apart from the background, some of its voxels as flat indices.
        present: The classes that `truth` holds, apart from the background.
    """

    name: str
    pixels: SpilledArray
    labels: SpilledArray
    truth: SpilledArray
    spacing: tuple[float, ...]
    labelled: NDArray[np.int64]
    centres: tuple[NDArray[np.int64], ...]
    present: tuple[int, ...]

    @property
    def middle(self) -> slice:
        """The middle one of the labelled slices, which stands for the volume in images."""
        number = self.labelled[len(self.labelled) // 2] if len(self.labelled) else len(self.pixels) // 2
        return slice(number, number + 1)


def thumbnail(volume: Volume, classes: int) -> Image.Image:
    """Return an image of the volume's middle labelled slice, tinted with its true mask."""
    return Image.fromarray(_tinted(volume.pixels[volume.middle], volume.labels[volume.middle][0].astype(int), classes))


def overlay(volume: Volume, predicted: NDArray[Any], classes: int) -> Image.Image:
    """Draw the volume's middle labelled slice three times in a row: plain, with the true mask, and as `predicted`."""
    pixels, truth = volume.pixels[volume.middle], volume.labels[volume.middle][0].astype(int)
    masks = (0 * truth, truth, predicted.astype(int))
    image = Image.fromarray(np.concatenate([_tinted(pixels, mask, classes) for mask in masks], axis=1))
    scale = _OVERLAY_SIDE / max(truth.shape)
    return image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)), Image.Resampling.NEAREST)


def _tinted(pixels: NDArray[Any], mask: NDArray[Any], classes: int) -> NDArray[np.uint8]:
    from matplotlib import colormaps

    shown = pixels[0] if pixels.shape[1] == 3 else pixels[0, :1]
    bare = np.broadcast_to(shown.transpose(1, 2, 0), (*mask.shape, 3))
    tint = 0.4 * bare + 0.6 * colormaps["tab10"]((mask - 1) % 10)[..., :3]
    return (255 * np.where(((mask > 0) & (mask <= classes))[..., None], tint, bare)).astype(np.uint8)


def distorted(pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Augment slices with a small random rotation, zoom, shift and contrast. Never mirror, as sides may be classes."""
    turn, zoom, across, down, contrast = (2 * torch.rand(5) - 1).tolist()
    cosine, sine = ((1 + 0.1 * zoom) * wave(math.radians(15) * turn) for wave in (math.cos, math.sin))
    matrix = torch.tensor([[cosine, -sine, 0.1 * across], [sine, cosine, 0.1 * down]]).expand(len(pixels), 2, 3)
    grid = affine_grid(matrix, list(pixels.shape), align_corners=False)
    pixels = grid_sample(pixels, grid, align_corners=False).clamp(0, 1).pow(1.3**contrast)
    return pixels, grid_sample(labels, grid, mode="nearest", align_corners=False)
