"""Reading pictures of any depth, with their pages and their transparency."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, ImageSequence

from umbel.common.errors import UsageError
from umbel.tasks import dicom

PICTURE_ENDINGS = (
    *(".jpg", ".jpeg", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)
WHITE = 255
_MOST_SAMPLES = 1 << 31
_BROKEN = (OSError, ValueError, SyntaxError, RuntimeError, IndexError, zlib.error, Image.DecompressionBombError)


class Header(NamedTuple):
    """What can be known of a picture without decoding it."""

    grey: bool
    deep: bool  # whether its samples are anything but bytes
    pages: int
    has_alpha: bool
    lossy: bool = False
    turned: bool = False  # whether its EXIF data turns or mirrors it


class Page(NamedTuple):
    """One upright page, with its samples as the file has them."""

    values: NDArray[Any]  # row, column, and one colour or three
    alpha: NDArray[np.float32] | None = None  # row, column, 1; from 0 to 1. It is None for an opaque page.
    indices: NDArray[np.uint8] | None = None  # into the palette, if there is one
    grey_palette: bool = False
    full_range: tuple[float, float] | None = None  # of what a DICOM file could store

    def over(self, ground: float | None) -> NDArray[Any]:
        """Return the values as they look on a plain ground. Without a ground, transparency is ignored."""
        if ground is None or self.alpha is None:
            return self.values
        return self.values * self.alpha + ground * (1 - self.alpha)


def is_picture(path: Path) -> bool:
    return path.name.lower().endswith(PICTURE_ENDINGS) or dicom.is_dicom(path)


def is_dicom(path: Path) -> bool:
    return not path.name.lower().endswith(PICTURE_ENDINGS) and dicom.is_dicom(path)


def read_header(path: Path) -> Header:
    if is_dicom(path):
        values = dicom.read_frames(path).values
        return Header(values.shape[3] == 1, values.dtype != np.uint8, len(values), False)
    if _is_deep_tiff(path):
        with _explained(path), tifffile.TiffFile(path) as tiff:
            samples = tiff.pages.first.samplesperpixel
            return Header(samples < 3, True, len(_tiff_pages(tiff)), samples in (2, 4))
    with _explained(path), Image.open(path) as image:
        grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        pages = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a phone adds a depth map or a preview
        lossy = image.format in ("JPEG", "MPO", "AVIF")
        deep = image.mode.startswith(("I", "F")) or _is_deep_png(image)
        turned = lossy and image.getexif().get(ExifTags.Base.Orientation, 1) > 1
        return Header(grey, deep, pages, image.has_transparency_data, lossy, turned)


def read_pages(path: Path) -> Iterator[Page]:
    if is_dicom(path):
        frames = dicom.read_frames(path)
        yield from (Page(values, full_range=frames.full_range) for values in frames.values)
    elif _is_deep_tiff(path):
        with _explained(path), tifffile.TiffFile(path) as tiff:
            yield from map(_tiff_page, _tiff_pages(tiff))
    else:
        with _explained(path), Image.open(path) as image:
            if _is_deep_png(image):  # Pillow would keep only the top byte
                yield _with_alpha(imagecodecs.png_decode(path.read_bytes()))
                return
            for page in [image] if image.format == "MPO" else ImageSequence.Iterator(image):
                yield _page(ImageOps.exif_transpose(page))


def is_transparent(path: Path, header: Header) -> bool:
    return header.has_alpha and next(read_pages(path)).alpha is not None


def picture_size(path: Path) -> tuple[int, int]:
    """Return a picture's upright width and height, without decoding it."""
    with _explained(path), Image.open(path) as image:
        on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if on_its_side else image.size


def _page(image: Image.Image) -> Page:
    if image.mode.startswith(("I", "F")):
        return Page(np.atleast_3d(np.asarray(image)))
    grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
    mode = ("L" if grey else "RGB") + "A" * image.has_transparency_data
    page = _with_alpha(np.atleast_3d(np.asarray(image.convert(mode))))
    if image.mode != "P":
        return page
    palette = np.reshape(image.getpalette() or [0, 0, 0], (-1, 3))
    return page._replace(indices=np.asarray(image), grey_palette=not np.ptp(palette, axis=1).any())


def _with_alpha(samples: NDArray[Any]) -> Page:
    if samples.shape[2] in (1, 3):
        return Page(samples)
    opaque = np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else 1
    alpha = (samples[..., -1:] / opaque).astype(np.float32)
    return Page(samples[..., :-1], alpha if alpha.min() < 1 else None)


def _is_deep_png(image: Any) -> bool:
    return image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B")


def _is_deep_tiff(path: Path) -> bool:
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    with _explained(path):
        with path.open("rb") as file:
            if file.read(2) not in (b"II", b"MM"):  # another format under this name, which Pillow knows by its content
                return False
        with tifffile.TiffFile(path) as tiff:
            return tiff.pages.first.dtype not in (np.uint8, np.bool_)


def _tiff_pages(tiff: Any) -> list[Any]:
    return [page for page in tiff.pages if not page.is_reduced] or [tiff.pages.first]


def _tiff_page(page: Any) -> Page:
    alpha = [each for each in page.extrasamples if each != tifffile.EXTRASAMPLE.UNSPECIFIED]
    if page.samplesperpixel - len(alpha) not in (1, 3) or page.size > _MOST_SAMPLES or page.dtype.kind not in "iuf":
        raise ValueError(f"it has {page.dtype} in the shape {page.shape}, and a picture has one band or three")
    samples = np.atleast_3d(np.moveaxis(page.asarray(), 0, 2) if page.axes == "SYX" else page.asarray())
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and samples.dtype.kind == "u":
        samples = 2**page.bitspersample - 1 - samples
    orientation = page.tags.valueof("Orientation", 1)
    samples = samples.swapaxes(0, 1) if orientation > 4 else samples
    return _with_alpha(
        samples[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    )


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except _BROKEN as error:
        raise UsageError(f"{path} is not a readable image ({error}). Replace or remove it.") from None
