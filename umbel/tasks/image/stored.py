"""Decoded images that are kept on the disk, and read as a batch needs them."""

import math
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from umbel.common.errors import UsageError
from umbel.common.storage.spill import SpilledArray, SpillFile
from umbel.tasks.image.pixels import Reading


class StoredImages(Dataset[tuple[Tensor, Tensor]]):
    """Pairs of pixels and a label. Only the labels are in memory."""

    def __init__(self, images: Iterable[Tensor], labels: Tensor, reading: Reading, folder: Path | None) -> None:
        shape = reading.shape
        dtype = torch.empty(0, dtype=reading.dtype).numpy().dtype
        spill = SpillFile(folder)
        size = len(labels) * math.prod(shape) * dtype.itemsize
        if size > shutil.disk_usage(spill.folder).free:
            raise UsageError(
                f"{len(labels)} images of {shape} take {size / 2**30:.3g} GiB, and {spill.folder} has less room. "
                "Lower task.size, or set task.cache_path."
            )
        for image in images:
            spill.put(image.numpy())
        self._pixels = SpilledArray(spill, 0, (len(labels), *shape), dtype)
        self._labels = labels
        self.values_in_an_example = math.prod(shape) + 1  # which the choice of an engine reads

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = range(len(self))[index]
        return torch.from_numpy(self._pixels[row : row + 1][0]), self._labels[row]
