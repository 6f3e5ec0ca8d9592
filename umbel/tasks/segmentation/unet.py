"""Segmenting with a U-Net (Ronneberger et al. 2015) in 2D or 3D, which trains on patches and slides over a scan.

The network is MONAI's `DynUNet`, the architecture of nnU-Net (Isensee et al. 2021).
"""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad

from umbel.common.config.extras import require
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.common.storage.state import dump_tensors
from umbel.data.dicom import MOST_SAMPLES
from umbel.tasks.segmentation import resampling
from umbel.tasks.segmentation.keys import SegmentationKeys
from umbel.tasks.segmentation.scans import Scan
from umbel.tasks.segmentation.volumes import Pixels, Volume, distorted

SETTINGS_FILE = "unet.json"
_LARGEST_PATCH = {2: (256, 256), 3: (96, 96, 96)}  # unless the experiment gives one
_PATCH_STEP = 8  # a side that is a multiple of this can be halved three times
_LEAST_HALVED = 8  # a level halves only the sides of at least this length
_FOREGROUND_SHARE = 0.5  # the chance that a training patch is centred on a labelled voxel
_OVERLAP = 0.5
_WINDOW_DEVIATION = 0.125  # of the Gaussian that weighs a window's voxels, as a share of its side. It is MONAI's.
_VOXELS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class UnetSegmenter:
    """What the task does differently for a U-Net, which sees every scan at the study's spacing."""

    keys: SegmentationKeys
    head: ClassVar[str] = "output_block"

    @property
    def channels(self) -> int:
        """The network's input channels. 2D images may be grey at one site and in colour at another."""
        return len(self.keys.channels or ()) or (1 if len(self._patch) == 3 else 3)

    @property
    def sample_depth(self) -> int:
        """The number of slices that one training sample reads."""
        return self._box[0]

    def build(self) -> nn.Module:
        return require("monai.networks.nets", extra="segmentation").DynUNet(**self._network)

    def prepared(self, scan: Scan, path: Path) -> NDArray[np.float16]:
        """Return the pixels of the scan from `path` at the study's spacing."""
        if scan.slices.shape[1] > self.channels:
            problem = f"{path} is in colour, and a 3D U-Net reads one channel. Set task.channels = [0, 1, 2]."
            raise UsageError(problem, code="channel-not-grey")
        shape = resampling.shape_at(scan.shape, scan.spacing, self.keys.spacing)
        if math.prod(shape) > MOST_SAMPLES:
            problem = f"At task.spacing, {path} would have over 2^31 voxels. Check that both are in millimetres."
            raise UsageError(problem, code="too-large")
        return resampling.resampled_pixels(scan.normalised(self.keys.window), shape)

    def batch(self, volumes: list[Volume]) -> list[Tensor]:
        pixels, labels = (torch.stack(column) for column in zip(*map(self._sample, volumes), strict=True))
        return [_channels_last(pixels), labels]

    def logits(self, model: nn.Module, pixels: Tensor) -> Tensor:
        return model(pixels).float()

    def segment(self, model: nn.Module, pixels: Pixels, shape: tuple[int, ...]) -> NDArray[Any]:
        """Return each voxel's predicted class on the grid `shape`, which spans the same box as `pixels`."""
        return resampling.likeliest_classes(self._chances(model, pixels), len(pixels), shape, self.keys.labelling.dtype)

    def segment_middle(self, model: nn.Module, volume: Volume) -> NDArray[Any]:
        return self.segment(model, volume.pixels, volume.labels.shape)[volume.middle][0]

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write the weights, and the settings with which plain MONAI builds the network and prepares its input."""
        keys = self.keys
        settings: dict[str, Any] = {
            "network": self._network,
            "patch": self._patch,
            "spacing": keys.spacing,
            "window": keys.window,
            "channels": keys.channels or [keys.channel],
            "labels": keys.labelling.names,
        }
        if len(self._patch) == 2:
            settings["plane"] = keys.plane
        write_atomic(folder / "model.safetensors", dump_tensors(model.state_dict()))
        write_atomic(folder / SETTINGS_FILE, json.dumps(settings, indent=2).encode())

    def _sample(self, volume: Volume) -> tuple[Tensor, Tensor]:
        """Draw one training patch. Half are centred on a class, chosen evenly, so that small structures are seen."""
        shape = volume.labels.shape
        if volume.centres and torch.rand(()) < _FOREGROUND_SHARE:
            voxels = volume.centres[_random_below(len(volume.centres))]
            centre = np.unravel_index(voxels[_random_below(len(voxels))], shape)
            firsts = [int(middle) - side // 2 for middle, side in zip(centre, self._box, strict=True)]
        else:
            firsts = [_random_below(max(1, own - side + 1)) for own, side in zip(shape, self._box, strict=True)]
        starts = (max(0, min(first, own - side)) for first, own, side in zip(firsts, shape, self._box, strict=True))
        slices, rows, columns = (slice(start, start + side) for start, side in zip(starts, self._box, strict=True))
        pixels = self._padded(volume.pixels[slices][..., rows, columns])
        labels = self._padded(volume.labels[slices][:, None, rows, columns])
        if self.keys.augment:
            pixels, labels = distorted(pixels, labels)
        pixels = pixels.expand(-1, self.channels, -1, -1)
        if len(self._patch) == 2:
            return pixels[0], labels[0, 0].long()
        return pixels.transpose(0, 1), labels[:, 0].long()

    def _padded(self, values: NDArray[Any]) -> Tensor:
        """Centre the part of a small volume (slice, colour, row, column) in a patch of zeros, as prediction does."""
        depth, _, height, width = values.shape
        gaps = [self._box[2] - width, self._box[1] - height, 0, self._box[0] - depth]
        margins = [margin for gap in gaps for margin in (gap // 2, gap - gap // 2)]
        return pad(torch.from_numpy(values.astype(np.float32)), margins)

    def _chances(self, model: nn.Module, pixels: Pixels) -> Iterator[Tensor]:
        """Yield each slice's class probabilities in order, as (class, row, column).

        MONAI slides its windows over one slab of slices at a time, and overlapping slabs are blended here. The memory
        that the probabilities take so grows with the patch's depth, and not with the scan's.
        """
        depth = min(self._box[0], len(pixels))
        stride = max(1, int(depth * (1 - _OVERLAP)))
        starts = [*range(0, len(pixels) - depth, stride), len(pixels) - depth]
        weights = torch.exp(-0.5 * ((torch.arange(depth) - (depth - 1) / 2) / (_WINDOW_DEVIATION * depth)).square())
        unfinished: list[Tensor] = []
        for start, following in zip(starts, [*starts[1:], len(pixels)], strict=True):
            for number, logits in enumerate(self._slab_logits(model, pixels[start : start + depth]).unbind(1)):
                weighted = logits.softmax(0) * weights[number]
                if number < len(unfinished):
                    unfinished[number] += weighted
                else:
                    unfinished.append(weighted)
            for _ in range(following - start):
                total = unfinished.pop(0)
                yield total / total.sum(0)

    def _slab_logits(self, model: nn.Module, slab: NDArray[Any]) -> Tensor:
        """Return the logits (class, slice, row, column) of as many slices as a patch has, on the CPU."""
        inputs = torch.from_numpy(slab).float().expand(-1, self.channels, -1, -1)
        logits = require("monai.inferers", extra="segmentation").sliding_window_inference(
            inputs if len(self._patch) == 2 else inputs.transpose(0, 1)[None],
            self._patch,
            sw_batch_size=max(1, _VOXELS_AT_ONCE // math.prod(self._patch)),
            predictor=lambda windows: self.logits(model, _channels_last(windows)),
            overlap=_OVERLAP,
            mode="gaussian",
            sw_device=next(model.parameters()).device,
        )
        return logits.transpose(0, 1) if len(self._patch) == 2 else logits[0]

    @property
    def _patch(self) -> tuple[int, ...]:
        return self.keys.patch or _LARGEST_PATCH[self.keys.dimensions or 3]

    @property
    def _box(self) -> tuple[int, ...]:
        """The patch as slices, rows and columns."""
        return (1, *self._patch)[-3:]

    @property
    def _network(self) -> dict[str, Any]:
        """The arguments of `DynUNet`. Each level halves the sides that allow it, so that any patch fits."""
        widths = self.keys.widths or ()
        sides = self._patch
        strides = [[1] * len(sides)]
        for _ in widths[1:]:
            strides.append([2 if side >= _LEAST_HALVED and side % 2 == 0 else 1 for side in sides])
            sides = tuple(side // stride for side, stride in zip(sides, strides[-1], strict=True))
        return {
            "spatial_dims": len(sides),
            "in_channels": self.channels,
            "out_channels": self.keys.labelling.classes + 1,
            "kernel_size": [3] * len(widths),
            "strides": strides,
            "upsample_kernel_size": strides[1:],
            "filters": widths,
            # GroupNorm mixes no patients, and unlike InstanceNorm it keeps the faster memory format.
            "norm_name": ("group", {"num_groups": math.gcd(8, *widths)}),
        }


def find_geometry(scans: Iterable[Scan], keys: SegmentationKeys) -> dict[str, Any]:
    """Find the settings `spacing` and `patch` from some scans, given `dimensions` and any spacing in `keys`.

    The spacing is the scans' median. The patch is their median shape at that spacing, up to a limit.
    """
    grids = [(scan.shape, scan.spacing) for scan in scans]
    dimensions = keys.dimensions or 3
    spacing = keys.spacing
    if spacing is None and (known := [own for _, own in grids if own]):
        spacing = tuple(float(f"{each:.4g}") for each in np.median(known, axis=0)[-dimensions:])
    usual = np.median([resampling.shape_at(shape, own, spacing) for shape, own in grids], axis=0)[-dimensions:]
    patch = np.minimum(_PATCH_STEP * np.ceil(usual / _PATCH_STEP), _LARGEST_PATCH[dimensions]).astype(int)
    return {"spacing": spacing, "patch": tuple(patch.tolist())}


def _random_below(count: int) -> int:
    return int(torch.randint(count, ()))


def _channels_last(pixels: Tensor) -> Tensor:
    """Return a batch in the memory format in which a CPU convolves fastest."""
    layout = torch.channels_last_3d if pixels.ndim == 5 else torch.channels_last
    return torch.empty_like(pixels, memory_format=layout).copy_(pixels)
