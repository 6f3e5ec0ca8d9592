"""Segmenting volumes with SAM, slice by slice: drawing training slices, and predicting whole volumes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import interpolate

from umbel.tasks.pretrained import pretrained_model
from umbel.tasks.segmentation import sam
from umbel.tasks.segmentation.keys import SegmentationKeys
from umbel.tasks.segmentation.scans import Scan
from umbel.tasks.segmentation.volumes import Pixels, Volume, distorted

_LABELLED_SHARE = 2 / 3  # the chance that a training sample is centred on a slice that has labels
_PIXELS_AT_ONCE = 8 * 224**2


@dataclass(frozen=True)
class SamSegmenter:
    """What the task does differently for SAM, which sees each slice stretched to a square."""

    keys: SegmentationKeys
    head: ClassVar[str] = "mask_decoder"

    @property
    def channels(self) -> int:
        return len(self.keys.channels or "rgb")

    @property
    def sample_depth(self) -> int:
        """The number of slices that one training sample reads."""
        return self.keys.slices

    def build(self) -> nn.Module:
        keys = self.keys
        name = f"facebook/{keys.pretrained}" if keys.pretrained.startswith("sam-vit-") else keys.pretrained
        source = keys.pretrained_path or name
        pretrained = pretrained_model("SamModel", source, key="task.pretrained", extra="segmentation")
        model = sam.fitted(pretrained, size=self._side, classes=keys.labelling.classes, channels=self.channels)
        sam.tune(model, keys.tune, widened=bool(keys.channels))
        return model

    def prepared(self, scan: Scan, path: Path) -> NDArray[np.float16]:
        """Return the pixels of the scan from `path` on the grid that they are held on, which is the scan's own."""
        return scan.normalised(self.keys.window)

    def batch(self, volumes: list[Volume]) -> list[Tensor]:
        return [torch.cat(column) for column in zip(*map(self._sample, volumes), strict=True)]

    def logits(self, model: nn.Module, pixels: Tensor) -> Tensor:
        return sam.class_scores(model, pixels, pixels.shape[2:])

    def segment(self, model: nn.Module, pixels: Pixels, shape: tuple[int, ...]) -> NDArray[Any]:
        """Return each voxel's predicted class on the grid `shape`. The model runs on a few slices at a time."""
        step = max(1, _PIXELS_AT_ONCE // self._side**2)
        device = next(model.parameters()).device
        classes: NDArray[Any] = np.empty(shape, self.keys.labelling.dtype)
        for rows in (slice(first, first + step) for first in range(0, len(pixels), step)):
            scores = sam.class_scores(model, self._resized(pixels[rows]).to(device), shape[1:])
            classes[rows] = scores.argmax(1).cpu().numpy()
        return classes

    def segment_middle(self, model: nn.Module, volume: Volume) -> NDArray[Any]:
        return self.segment(model, volume.pixels[volume.middle], (1, *volume.labels.shape[1:]))[0]

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)

    def _sample(self, volume: Volume) -> tuple[Tensor, Tensor]:
        """Draw a training sample: the pixels and labels of up to `task.slices` neighbouring slices, resized."""
        depth, count = len(volume.pixels), self.keys.slices
        places = volume.labelled if len(volume.labelled) and torch.rand(()) < _LABELLED_SHARE else range(depth)
        first = max(0, min(int(places[int(torch.randint(len(places), ()))]) - count // 2, depth - count))
        pixels = self._resized(volume.pixels[first : first + count])
        labels = torch.from_numpy(volume.labels[first : first + count].astype(np.float32))[:, None]
        labels = interpolate(labels, self._side, mode="nearest-exact")
        if self.keys.augment:
            pixels, labels = distorted(pixels, labels)
        return pixels, labels[:, 0].long()

    def _resized(self, pixels: NDArray[Any]) -> Tensor:
        resized = interpolate(torch.from_numpy(pixels).float(), self._side, mode="bilinear", antialias=True)
        return resized.expand(-1, 3, -1, -1) if resized.shape[1] == 1 else resized

    @property
    def _side(self) -> int:
        return -(-self.keys.size // sam.PATCH) * sam.PATCH
