"""Converting an image file's pixel values to the levels from 0 to 255 that a model gets, on one scale for all sites."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from umbel.data.folders import Remarks
from umbel.data.images import WHITE, Page, is_transparent, read_header, read_pages, remark_on_pages

_LARGEST_DEFAULT_SIDE = 224
_MEASURED = 256  # about this many images are sampled to find the commonest size
_LUMA = (0.299, 0.587, 0.114)
_TWELVE_BITS = 2**12 - 1
_SIXTEEN_BITS = 2**16 - 1
_NARROW = 1 / 16  # values that span less than this share of their range have little contrast


@dataclass(frozen=True)
class Reading:
    """The settings with which a run decodes every image into a tensor of levels from 0 to 255.

    `shape` is (channels, height, width). `window` has the values that become black and white in images of over 8 bits,
    and makes the levels floats instead of bytes. `background` is the grey level behind transparent pixels. With
    `one_scale`, a file of fewer bits than the window spans is stretched to the window's depth.
    """

    shape: tuple[int, int, int]
    window: tuple[float, float] | None
    background: int | None
    one_scale: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.window else torch.uint8

    def read(self, path: Path, remarks: Remarks) -> torch.Tensor:
        channels, height, width = self.shape
        page = next(pages := read_pages(path))
        if next(pages, None) is not None:
            remarks.add("file(s) have several pages or frames, and only the first is read", path, "extra-pages")
        remark_on_pages(path, [page], self.background, remarks)
        if page.values.dtype != np.uint8:
            page = page._replace(values=self._levels(page, path, remarks))
        levels = page.over(self.background)
        if self.window and page.values.dtype != np.uint8:
            grey = levels @ np.array(_LUMA)[:, None] if channels < levels.shape[2] else levels
            planes = [Image.fromarray(plane) for plane in np.moveaxis(grey, 2, 0).astype(np.float32)]
        else:
            as_bytes = np.rint(levels).astype(np.uint8) if levels.dtype != np.uint8 else levels
            image = Image.fromarray(as_bytes[..., 0] if as_bytes.shape[2] == 1 else as_bytes)
            planes = [image.convert("L" if channels == 1 else "RGB")]
        resized = [np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes]
        pixels = np.broadcast_to(np.dstack(resized), (height, width, channels))
        if np.ptp(pixels, axis=(0, 1)).max() < 1:
            remarks.add("image(s) are of one colour, as the model sees them", path, "blank-image")
        return torch.from_numpy(pixels.copy()).permute(2, 0, 1).to(self.dtype)

    def _levels(self, page: Page, path: Path, remarks: Remarks) -> NDArray[Any]:
        values = page.values
        if page.white_is_zero and values.dtype.kind != "u":
            remarks.add("image(s) ask to be inverted, and aren't", path, "inversion-ignored", "Save them inverted.")
        if self.window is None:
            remarks.add("image(s) would be cut to 8 bits", path, "bits-lost", "Set task.window in a new run.")
            if page.full_range is None:  # keep the high byte, which stored runs without a window rely on
                scaled = values if values.dtype.kind == "f" else values / 256
                return np.nan_to_num(scaled).clip(0, WHITE).astype(np.uint8)
        low, high = self.window or page.full_range or (0, WHITE)
        if self.one_scale:
            page = page.deepened((low, high))
        levels = np.nan_to_num((page.measured.astype(np.float64) - low) * (WHITE / (high - low)))
        if levels.min() < 0 or levels.max() > WHITE + 1e-6:
            remarks.add("image(s) have values beyond task.window, which become black or white", path, "clipped")
        return levels.clip(0, WHITE)


def find_shape(paths: Sequence[Path]) -> tuple[int, int]:
    measured = paths[:: max(1, len(paths) // _MEASURED)]
    return usual_size(Counter(next(read_pages(path)).values.shape[:2] for path in measured))


def usual_size(sizes: Counter[Any]) -> tuple[int, int]:
    """Return the commonest (height, width) among the counted `sizes`, scaled down so that no side is over 224."""
    height, width = sizes.most_common(1)[0][0]
    shrink = min(1.0, _LARGEST_DEFAULT_SIDE / max(height, width))
    return max(1, round(height * shrink)), max(1, round(width * shrink))


def find_keys(paths: Sequence[Path]) -> dict[str, Any]:
    """Infer the settings that decode these images without loss: channels, pixel range (`window`) and background."""
    headers = {path: read_header(path) for path in paths}
    deep = [path for path, header in headers.items() if header.deep]
    return {
        "channels": 1 if all(header.grey for header in headers.values()) else 3,
        "window": _window(deep, beside_bytes=len(deep) < len(paths)) if deep else None,
        "background": WHITE if any(is_transparent(*pair) for pair in headers.items()) else None,
    }


def _window(paths: Sequence[Path], *, beside_bytes: bool) -> tuple[float, float]:
    """Return the values that become black and white, for a set of images of over 8 bits.

    The window is the full range of the bits in use, such as 0 to 4095. It is the values' own range if some are
    negative, or if they span little of the full range and the data set has no 8-bit images (`beside_bytes`).
    """
    low = math.inf
    high = -math.inf
    whites = set()
    for path in paths:
        page = next(read_pages(path))
        whites.add(page.white)
        values = page.measured
        finite = values[np.isfinite(values)]
        if finite.size:
            low = min(low, float(finite.min()))
            high = max(high, float(finite.max()))
    if len(declared := sorted(filter(None, whites))) > 1 and low >= 0 and high <= declared[-1]:
        return 0.0, float(next(white for white in declared if white >= high))  # shallower files are stretched to it
    top = 1 if high <= 1 else max(WHITE, 2 ** math.ceil(high).bit_length() - 1)
    if beside_bytes and top > _TWELVE_BITS:  # such files are mostly 8-bit images that an editor has saved with 16
        top = max(top, _SIXTEEN_BITS)
    if low < high and (low < 0 or (high - low < _NARROW * top and not beside_bytes)):
        return low, high
    return 0.0, float(top)
