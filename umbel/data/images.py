"""Reading image files of any bit depth, including multi-page files, transparency and DICOM."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from umbel.common.errors import UsageError
from umbel.data import dicom
from umbel.data.folders import Remarks

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)
WHITE = 255
_WHITE_IS_ZERO = tifffile.PHOTOMETRIC.MINISWHITE
_DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    RuntimeError,
    IndexError,
    zlib.error,
    Image.DecompressionBombError,
)


class Header(NamedTuple):
    """An image's pixel format: grey or colour, bit depth and transparency. Most formats give it without decoding."""

    grey: bool
    deep: bool  # whether its samples are anything but unsigned 8-bit integers
    has_alpha: bool


class Page(NamedTuple):
    """One page or frame of an image file, turned upright, with its pixel values at the file's own bit depth."""

    values: NDArray[Any]  # row, column, and one colour or three
    alpha: NDArray[np.float32] | None = None  # row, column, 1; from 0 to 1. It is None for an opaque page.
    indices: NDArray[np.uint8] | None = None  # into the palette, if there is one
    grey_palette: bool = False
    full_range: tuple[float, float] | None = None  # the lowest and highest value possible, if the file says
    no_data: float | None = None  # the value that the file declares to be no measurement
    white_is_zero: bool = False  # the file stores white as 0. If `values` are unsigned, they are already inverted.
    disputed: bool = False  # whether its DICOM header disagrees with itself on which end is bright
    has_unit: bool = False  # whether a value means the same at any bit depth, as in CT
    spacing: tuple[float, ...] = ()  # between rows and between columns, in millimetres, if the file says

    @property
    def white(self) -> float | None:
        """The value that the file's bit depth makes white, or None if that is unknown or the values have a unit."""
        if self.full_range is None:
            return WHITE if self.values.dtype == np.uint8 else None
        return None if self.has_unit else self.full_range[1]

    def deepened(self, window: tuple[float, float]) -> "Page":
        """Return the page at the bit depth that `window` is given in, if the file has fewer bits."""
        if self.white is None or window[0] < 0 or self.white >= window[1] / 2:
            return self
        top = 2 ** (math.ceil(window[1]) - 1).bit_length() - 1
        return self._replace(values=self.values * np.float32(top / self.white), full_range=(0, top))

    @property
    def measured(self) -> NDArray[Any]:
        """The pixel values, with NaN wherever the file's "no data" value stands."""
        return self.values if self.no_data is None else np.where(self.values == self.no_data, np.nan, self.values)

    def over(self, ground: float | None) -> NDArray[Any]:
        """Return the pixel values alpha-blended over the grey level `ground`. With None, transparency is ignored."""
        if ground is None or self.alpha is None:
            return self.values
        return self.values * self.alpha + ground * (1 - self.alpha)


def is_image(path: Path) -> bool:
    return path.name.lower().endswith(IMAGE_ENDINGS) or is_dicom(path)


def is_dicom(path: Path) -> bool:
    """Return whether a file is DICOM, by its ending or, since scanners often write none, by its "DICM" marker."""
    if path.name.lower().endswith(dicom.ENDINGS):
        return True
    if path.name.lower().endswith(IMAGE_ENDINGS) or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_header(path: Path) -> Header:
    if is_dicom(path):
        values = dicom.read_frames(path).values
        return Header(values.shape[3] == 1, values.dtype != np.uint8, False)
    if _needs_tifffile(path):
        with _as_usage_error(path), tifffile.TiffFile(path) as tiff:
            samples = tiff.pages.first.samplesperpixel
            return Header(samples < 3, tiff.pages.first.dtype != np.uint8, samples in (2, 4))
    with _opened(path) as image:
        deep = image.mode.startswith(("I", "F")) or _is_deep_png(image) or _deep_colour_page(image, path) is not None
        return Header(_is_grey(image), deep, image.has_transparency_data)


def read_pages(path: Path) -> Iterator[Page]:
    if is_dicom(path):
        fields = dicom.read_frames(path)._asdict()
        yield from (Page(values, **fields) for values in fields.pop("values"))
    elif _needs_tifffile(path):
        with _as_usage_error(path), tifffile.TiffFile(path) as tiff:
            yield from _tiff_pages(tiff)
    else:
        with _opened(path) as image:
            if deep := _deep_colour_page(image, path):
                yield deep
                return
            # A phone adds a depth map or a preview to its JPEG.
            for page in [image] if image.format == "MPO" else ImageSequence.Iterator(image):
                tags = getattr(page, "tag_v2", {})
                white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
                yield _pillow_page(ImageOps.exif_transpose(page))._replace(white_is_zero=white_is_zero)


def is_transparent(path: Path, header: Header) -> bool:
    return header.has_alpha and next(read_pages(path)).alpha is not None


def remark_on_pages(path: Path, pages: Sequence[Page], background: int | None, remarks: Remarks) -> None:
    """Note in `remarks` if an image may be inverted (its DICOM tags conflict) or would lose its transparency."""
    if pages[0].disputed:
        remarks.add(f"image(s) have {dicom.DISPUTED}, and the latter counts", path, "disputed-polarity")
    if background is None and any(page.alpha is not None for page in pages):
        remedy = "Set task.background=255 in a new run."
        remarks.add("image(s) have transparency, which is ignored", path, "transparency-ignored", remedy)


def is_lossy(path: Path) -> bool:
    if is_dicom(path) or _needs_tifffile(path):
        return False
    with _opened(path) as image:
        if image.format == "WEBP":
            return b"VP8L" not in path.read_bytes()  # the name of the chunk that holds lossless data
        return image.format in ("JPEG", "MPO", "AVIF") or "jpeg" in str(image.info.get("compression"))


def orientation(path: Path) -> int:
    """Return an image's EXIF orientation, from 1 to 8. An image that is stored upright, or has no such tag, gives 1."""
    if is_dicom(path):
        return 1
    if _needs_tifffile(path):
        with _as_usage_error(path), tifffile.TiffFile(path) as tiff:
            return int(tiff.pages.first.tags.valueof("Orientation", 1)) or 1
    with _opened(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation) or 1


def image_size(path: Path) -> tuple[int, int]:
    """Return an image's width and height once it is turned upright, without decoding its pixels."""
    with _opened(path) as image:
        on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        already_turned = image.format == "TIFF"
        return (image.height, image.width) if on_its_side and not already_turned else image.size


def _pillow_page(image: Image.Image) -> Page:
    if image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
        clear = values == image.info.get("transparency", np.nan)
        return Page(values, (~clear).astype(np.float32) if clear.any() else None)
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        mode += "A"
    page = _with_alpha(np.atleast_3d(np.asarray(image.convert(mode))))
    if image.mode != "P":
        return page
    palette = np.reshape(image.getpalette() or [0, 0, 0], (-1, 3))
    return page._replace(indices=np.asarray(image), grey_palette=not np.ptp(palette, axis=1).any())


def _is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L" and image.mode != "P"


def _with_alpha(samples: NDArray[Any]) -> Page:
    if samples.shape[2] in (1, 3):
        return Page(samples)
    opaque = np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else 1
    alpha = (samples[..., -1:] / opaque).astype(np.float32)
    return Page(samples[..., :-1], alpha if alpha.min() < 1 else None)


def _deep_colour_page(image: Any, path: Path) -> Page | None:
    """Decode a multi-channel image of over 8 bits, which Pillow would cut to 8. Return None for any other image."""
    if _is_deep_png(image):
        return _with_alpha(imagecodecs.png_decode(path.read_bytes()))
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA", "LA"):
        samples = imagecodecs.jpeg2k_decode(path.read_bytes())
        return _with_alpha(samples) if samples.itemsize > 1 else None
    scaled_ppm = image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name == "ppm"
    if scaled_ppm and (top := image.tile[0].args[1]) > WHITE:
        samples = np.fromfile(path, ">u2", image.height * image.width * 3, offset=image.tile[0].offset)
        return Page(samples.astype(np.uint16).reshape(image.height, image.width, 3), full_range=(0, top))
    return None


def _is_deep_png(image: Any) -> bool:
    return image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B")


def _needs_tifffile(path: Path) -> bool:
    """Return whether a file is a TIFF that Pillow would refuse, or of which it would lose bits, bands or slices."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    with _as_usage_error(path):
        with path.open("rb") as file:
            if file.read(2) not in (b"II", b"MM"):  # another format under this name, which Pillow knows by its content
                return False
        with tifffile.TiffFile(path) as tiff:
            first = tiff.pages.first
            three_bands = first.samplesperpixel == 3 and first.photometric == tifffile.PHOTOMETRIC.MINISBLACK
            return first.dtype not in (np.uint8, np.bool_) or three_bands or _is_stack_in_one_page(tiff)


def _is_stack_in_one_page(tiff: Any) -> bool:
    """Return whether a TIFF holds a stack of slices but lists only the first, as ImageJ saves large stacks."""
    return (tiff.is_imagej or tiff.is_shaped or tiff.is_stk) and len(tiff.pages) == 1 and tiff.series[0].is_truncated


def _tiff_pages(tiff: Any) -> Iterator[Page]:
    first = tiff.pages.first
    if _is_stack_in_one_page(tiff):
        stack = _tiff_samples(tiff.series[0], first).reshape(-1, *first.shape)
        yield from (_tiff_page(first, samples) for samples in stack)
    else:
        for page in [page for page in tiff.pages if not page.is_reduced] or [first]:
            yield _tiff_page(page, _tiff_samples(page, page))


def _tiff_samples(part: Any, page: Any) -> NDArray[Any]:
    """Return the pixels of a TIFF page or stack of pages, or raise if they are too many or not grey or RGB.

    `part` is what to decode, and `page` is one page of it, which gives the pixel format.
    """
    alpha = [each for each in page.extrasamples if each != tifffile.EXTRASAMPLE.UNSPECIFIED]
    bands = page.samplesperpixel - len(alpha)
    if bands not in (1, 3) or part.size > dicom.MOST_SAMPLES or page.dtype.kind not in "iuf":
        raise ValueError(f"it has {page.dtype} in the shape {part.shape}, and an image has one band or three")
    return part.asarray()


def _tiff_page(page: Any, stored: NDArray[Any]) -> Page:
    samples = np.atleast_3d(np.moveaxis(stored, 0, 2) if page.axes == "SYX" else stored)
    white_is_zero = page.photometric == _WHITE_IS_ZERO
    no_data = page.nodata if "GDAL_NODATA" in page.tags else None
    if white_is_zero and samples.dtype.kind == "u":
        samples = 2**page.bitspersample - 1 - samples
    turn = page.tags.valueof("Orientation", 1)
    samples = samples.swapaxes(0, 1) if turn > 4 else samples
    upright = samples[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]
    return _with_alpha(upright)._replace(no_data=no_data, white_is_zero=white_is_zero)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that lies on its side.
    with _as_usage_error(path), path.open("rb") as file, Image.open(file) as image:
        yield image


@contextmanager
def _as_usage_error(path: Path) -> Iterator[None]:
    try:
        yield
    except _DECODING_ERRORS as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UsageError(
            f"{path} is not a readable image ({reason}). Replace or remove it.", code="unreadable-image"
        ) from None
