"""Images in folders: `[SITE/]{train,test}/CLASS/[PROVIDER/]IMAGE`."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import TensorDataset

from umbel.common.errors import UsageError
from umbel.tasks.base import Data, Split

logger = logging.getLogger(__name__)

MAX_PIXEL_BYTES = 16 << 30
_ENDINGS = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_LARGEST_DEFAULT_SIDE = 224
_SURVEYED = 256


class _Entry(NamedTuple):
    path: Path
    label: str
    site: str | None
    provider: str | None


def survey(root: Path) -> tuple[tuple[str, ...], tuple[int, int], int]:
    """The classes, a good (height, width) and the number of channels."""
    entries = _entries(root, "train") or _entries(root, "test")
    if not entries:
        raise UsageError(f"task.path: {root} has no images. Put them in train/CLASS/ and test/CLASS/.")
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for entry in entries[:: max(1, len(entries) // _SURVEYED)]:
        with _opened(entry.path) as image:
            sizes[image.height, image.width] += 1
            grey = grey and Image.getmodebase(image.mode) == "L" and image.mode != "P"
    height, width = sizes.most_common(1)[0][0]
    shrink = min(1.0, _LARGEST_DEFAULT_SIDE / max(height, width))
    size = max(1, round(height * shrink)), max(1, round(width * shrink))
    return tuple(sorted({entry.label for entry in entries})), size, 1 if grey else 3


def load(
    root: Path, split: Split, *, classes: Sequence[str], shape: tuple[int, int, int], by_provider: bool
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
    if len(entries) * int(np.prod(shape)) > MAX_PIXEL_BYTES:
        raise UsageError(f"{len(entries)} images of {shape} take over 16 GiB of memory. Lower task.size.")
    pixels = torch.empty(len(entries), *shape, dtype=torch.uint8)
    for row, entry in zip(pixels, entries, strict=True):
        row.copy_(_read(entry.path, shape))
    labels = torch.tensor([numbers[entry.label] for entry in entries])
    sites, providers = [entry.site for entry in entries], [entry.provider for entry in entries]
    by_provider = by_provider and split == "train"
    if by_provider and not all(providers):
        raise UsageError(f"{entries[providers.index(None)].path} is in no provider's folder. Move it into one.")
    return Data(
        TensorDataset(pixels, labels),
        labels=labels,
        sites=sites if all(sites) else None,
        providers=providers if by_provider else None,
    )


def _entries(root: Path, split: Split) -> list[_Entry]:
    if not root.is_dir():
        raise UsageError(f"task.path: {root} is not a folder. Point it at the one that holds train/ and test/.")
    if own := _child(root, split):
        return list(_images(own, None))
    if split == "test" and _child(root, "train"):
        return []
    at_sites = [(folder, _name(site)) for site in _folders(root) if (folder := _child(site, split))]
    if at_sites or split == "train" or any(_child(site, "train") for site in _folders(root)):
        return [entry for folder, site in at_sites for entry in _images(folder, site)]
    return list(_images(root, None))  # class folders with no splits are all for testing


def _images(folder: Path, site: str | None) -> Iterator[_Entry]:
    for label in _folders(folder):
        for child in _visible(label):
            provider = _name(child) if child.is_dir() else None
            yield from (_Entry(path, _name(label), site, provider) for path in _files(child))


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in _visible(path):
            yield from _files(child)
    elif path.suffix.lower() in _ENDINGS:
        yield path


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted((path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))), key=_name)
    except OSError as error:
        raise UsageError(f"Can't read {folder}: {error.strerror}.") from None


def _folders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def _child(folder: Path, name: str) -> Path | None:
    return next((path for path in _visible(folder) if path.name.lower() == name and path.is_dir()), None)


def _name(path: Path) -> str:
    return unicodedata.normalize("NFC", path.name)  # macOS stores accents apart from their letters


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path} is not a readable image ({error}). Replace or remove it.") from None


def _read(path: Path, shape: tuple[int, int, int]) -> torch.Tensor:
    channels, height, width = shape
    with _opened(path) as image:
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image).reshape(height, width, channels)).permute(2, 0, 1)
