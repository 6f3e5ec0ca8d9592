"""Images in folders: `[SITE/]{train,test}/CLASS/[PROVIDER/]IMAGE`."""

import logging
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from umbel.common.errors import UsageError
from umbel.tasks.base import Data, Split
from umbel.tasks.folders import (
    LITTER,
    PICTURE_ENDINGS,
    files_below,
    name_of,
    open_picture,
    subfolder,
    subfolders,
    visible,
)
from umbel.tasks.image.stored import StoredImages

logger = logging.getLogger(__name__)

IN_MEMORY_BYTES = 32 << 20  # of a split's pixels; more than this are kept on the disk
_LARGEST_DEFAULT_SIDE = 224
_SURVEYED = 256


class _Entry(NamedTuple):
    """An image file, with the class, site and provider that its folders name."""

    path: Path
    label: str
    site: str | None
    provider: str | None


def survey(root: Path) -> tuple[tuple[str, ...], tuple[int, int], int]:
    """Return the classes, a good (height, width) and the number of channels for the images in `root`."""
    entries = _entries(root, "train") or _entries(root, "test")
    if not entries:
        raise UsageError(f"task.path: {root} has no images. Put them in train/CLASS/ and test/CLASS/.")
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for entry in entries[:: max(1, len(entries) // _SURVEYED)]:
        with open_picture(entry.path) as image:
            sizes[image.height, image.width] += 1
            grey = grey and Image.getmodebase(image.mode) == "L" and image.mode != "P"
    height, width = sizes.most_common(1)[0][0]
    shrink = min(1.0, _LARGEST_DEFAULT_SIDE / max(height, width))
    size = max(1, round(height * shrink)), max(1, round(width * shrink))
    return tuple(sorted({entry.label for entry in entries})), size, 1 if grey else 3


def load(
    root: Path,
    split: Split,
    *,
    classes: Sequence[str],
    shape: tuple[int, int, int],
    by_provider: bool,
    cache: Path | None,
) -> Data | None:
    entries = _entries(root, split)
    numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(classes)}
    if strangers := sorted({entry.label for entry in entries} - set(numbers)):
        problem = f"{root} has {split} images of {', '.join(strangers)}, which task.classes doesn't list"
        if split == "test":
            raise UsageError(f"{problem}. Rename the folder, or add the class.")
        # The server writes the list, so failing here would tell it which classes a site has.
        logger.warning("%s. They are left out.", problem)
        entries = [entry for entry in entries if entry.label in numbers]
    if not entries:
        return None
    labels = torch.tensor([numbers[entry.label] for entry in entries])
    sites = [entry.site for entry in entries]
    providers = [entry.provider for entry in entries]
    by_provider = by_provider and split == "train"
    if by_provider and not all(providers):
        raise UsageError(f"{entries[providers.index(None)].path} is in no provider's folder. Move it into one.")
    images = (read(entry.path, shape) for entry in entries)
    in_memory = len(entries) * math.prod(shape) <= IN_MEMORY_BYTES
    return Data(
        _in_memory(images, labels, shape) if in_memory else StoredImages(images, labels, shape, cache),
        labels=labels,
        sites=sites if all(sites) else None,
        providers=providers if by_provider else None,
    )


def _in_memory(images: Iterator[torch.Tensor], labels: torch.Tensor, shape: tuple[int, ...]) -> TensorDataset:
    pixels = torch.empty(len(labels), *shape, dtype=torch.uint8)
    for row, image in zip(pixels, images, strict=True):
        row.copy_(image)
    return TensorDataset(pixels, labels)


def _entries(root: Path, split: Split) -> list[_Entry]:
    if not root.is_dir():
        raise UsageError(f"task.path: {root} is not a folder. Point it at the one that holds train/ and test/.")
    if own := subfolder(root, split):
        return list(_images(own, None))
    if split == "test" and subfolder(root, "train"):
        return []
    at_sites = [(folder, name_of(site)) for site in subfolders(root) if (folder := subfolder(site, split))]
    if at_sites or split == "train" or any(subfolder(site, "train") for site in subfolders(root)):
        return [entry for folder, site in at_sites for entry in _images(folder, site)]
    return list(_images(root, None))  # class folders with no splits are all for testing


def _images(folder: Path, site: str | None) -> Iterator[_Entry]:
    for label in subfolders(folder):
        for child in visible(label):
            provider = name_of(child) if child.is_dir() else None
            for path in files_below(child, ("",)):
                if path.name.lower().endswith(PICTURE_ENDINGS):
                    yield _Entry(path, name_of(label), site, provider)
                elif path.name.lower() not in LITTER:
                    _warn_once(f"The *{path.suffix} files in {folder} are left out: Umbel reads no such pictures.")


def read(path: Path, shape: tuple[int, int, int]) -> torch.Tensor:
    channels, height, width = shape
    with open_picture(path) as image:
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image).reshape(height, width, channels)).permute(2, 0, 1)


_warn_once = cache(logger.warning)
