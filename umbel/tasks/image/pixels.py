"""From a picture's own samples to the levels from 0 to 255 that a model gets, on one scale for all sites."""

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
_MEASURED = 256  # pictures, for the commonest size
_LUMA = (0.299, 0.587, 0.114)
_TWELVE_BITS = 2**12 - 1
_SIXTEEN_BITS = 2**16 - 1
_NARROW = 1 / 16  # of the range that the bits allow


@dataclass(frozen=True)
class Reading:
    """How a run reads pictures. With a `window` the levels are floats, and otherwise bytes."""

    shape: tuple[int, int, int]
    window: tuple[float, float] | None
    background: int | None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.window else torch.uint8

    def read(self, path: Path, remarks: Remarks) -> torch.Tensor:
        channels, height, width = self.shape
        page = next(pages := read_pages(path))
        if next(pages, None) is not None:
            remarks.add("file(s) have several pages or frames, and only the first is read", path)
        remark_on_pages(path, [page], self.background, remarks)
        if page.values.dtype != np.uint8:
            page = page._replace(values=self._levels(page, path, remarks))
        levels = page.over(self.background)
        if self.window and page.values.dtype != np.uint8:
            grey = levels @ np.array(_LUMA)[:, None] if channels < levels.shape[2] else levels
            planes = [
                _resized(Image.fromarray(grey[..., each].astype(np.float32)), self.shape)
                for each in range(grey.shape[2])
            ]
            pixels = np.broadcast_to(np.dstack(planes), (height, width, channels))
        else:
            as_bytes = np.rint(levels).astype(np.uint8) if levels.dtype != np.uint8 else levels
            image = Image.fromarray(as_bytes[..., 0] if as_bytes.shape[2] == 1 else as_bytes)
            pixels = _resized(image.convert("L" if channels == 1 else "RGB"), self.shape).reshape(
                height, width, channels
            )
        if np.ptp(pixels, axis=(0, 1)).max() < 1:
            remarks.add("picture(s) are of one colour, as the model sees them", path)
        return torch.from_numpy(pixels.copy()).permute(2, 0, 1).to(self.dtype)

    def _levels(self, page: Page, path: Path, remarks: Remarks) -> NDArray[Any]:
        values = page.values
        if page.white_is_zero and values.dtype.kind != "u":
            remarks.add("picture(s) ask to be shown inverted, but are read as their numbers are", path)
        if self.window is None:
            remarks.add("picture(s) have over 8 bits, and lose the rest. Set task.window=[LOW,HIGH] in a new run", path)
            if page.full_range is None:  # as runs without a window have always read them
                return (
                    np.nan_to_num(values / 256 if values.dtype.kind != "f" else values).clip(0, WHITE).astype(np.uint8)
                )
        low, high = self.window or page.full_range or (0, WHITE)
        if page.full_range and np.ptp(page.full_range) < (high - low) / 2:
            remarks.add("picture(s) have fewer bits than task.window spans, and so look dimmer than others", path)
        levels = np.nan_to_num((page.measured.astype(np.float64) - low) * (WHITE / (high - low)))
        if levels.min() < 0 or levels.max() > WHITE + 1e-6:
            remarks.add("picture(s) have values beyond task.window, which become black or white", path)
        elif 1 <= np.ptp(levels) < _NARROW * WHITE:
            remarks.add("picture(s) span under a sixteenth of task.window, and so have little contrast", path)
        return levels.clip(0, WHITE)


def find_shape(paths: Sequence[Path]) -> tuple[int, int]:
    measured = paths[:: max(1, len(paths) // _MEASURED)]
    return usual_size(Counter(next(read_pages(path)).values.shape[:2] for path in measured))


def usual_size(sizes: Counter[Any]) -> tuple[int, int]:
    """Return the commonest height and width, scaled down if they are large."""
    height, width = sizes.most_common(1)[0][0]
    shrink = min(1.0, _LARGEST_DEFAULT_SIDE / max(height, width))
    return max(1, round(height * shrink)), max(1, round(width * shrink))


def find_keys(paths: Sequence[Path]) -> dict[str, Any]:
    """Return the `channels`, `window` and `background` that keep what these pictures hold."""
    headers = {path: read_header(path) for path in paths}
    deep = [path for path, header in headers.items() if header.deep]
    return {
        "channels": 1 if all(header.grey for header in headers.values()) else 3,
        "window": _window(deep, beside_bytes=len(deep) < len(paths)) if deep else None,
        "background": WHITE if any(is_transparent(*pair) for pair in headers.items()) else None,
    }


def _window(paths: Sequence[Path], *, beside_bytes: bool) -> tuple[float, float]:
    """Return the range that the bits in use allow, or the values' own where that one would waste them."""
    low = math.inf
    high = -math.inf
    for path in paths:
        values = next(read_pages(path)).measured
        finite = values[np.isfinite(values)]
        if finite.size:
            low = min(low, float(finite.min()))
            high = max(high, float(finite.max()))
    top = 1 if high <= 1 else max(WHITE, 2 ** math.ceil(high).bit_length() - 1)
    if beside_bytes and top > _TWELVE_BITS:  # such files are mostly 8-bit pictures that an editor has saved with 16
        top = max(top, _SIXTEEN_BITS)
    if low < high and (low < 0 or (high - low < _NARROW * top and not beside_bytes)):
        return low, high
    return 0.0, float(top)


def _resized(image: Image.Image, shape: tuple[int, int, int]) -> NDArray[Any]:
    return np.asarray(image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR))
