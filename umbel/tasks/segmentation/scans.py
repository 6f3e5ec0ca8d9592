"""Reading NIfTI volumes, DICOM series and 2D images as arrays of slices, and writing masks on the same grids."""

import gzip
import io
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray

from umbel.common.config.extras import require
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.data import dicom
from umbel.data.folders import Remarks, without_litter
from umbel.data.images import Page, is_dicom, read_pages, remark_on_pages
from umbel.tasks.segmentation.cases import NIFTI_ENDINGS, SEVERAL_CHANNELS, Sources

_PERCENTILES = (0.5, 99.5)
_AFFINE_TOLERANCE = 0.01  # of a voxel
_MAX_GZIP_RATIO = 1032  # gzip can't compress anything by a larger factor
_MILLIMETRES = {1: 1000, 3: 0.001}  # in a metre and in a micron, by NIfTI's codes for them
_RAS = np.array([[0, 1], [1, 1], [2, 1]])


@dataclass(frozen=True)
class Scan:
    """An image or a mask as an array of slices, with the geometry that is needed to write a mask on the same grid."""

    slices: NDArray[Any]  # slice, colour, row, column
    nifti: Any = None  # the file's own grid and header
    axis: int = 0  # the axis along which the volume was sliced, after reorienting it to RAS
    modalities: bool = False  # whether each colour is a channel with a scale of its own
    spacing: tuple[float, ...] | None = None  # between slices, rows and columns, in millimetres, if the file says

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slices[:, 0].shape

    def normalised(self, window: tuple[float, float] | None) -> NDArray[np.float16]:
        """Return the slices scaled from `window`, or else from the scan's own percentiles, to 0-1. NaN becomes 0.

        No statistic is shared between scans, so one patient's data never affects another's input.
        """
        values = self.slices.astype(np.float32)
        for part in np.moveaxis(values, 1, 0) if self.modalities else [values]:
            finite = part if np.isfinite(part).all() else part[np.isfinite(part)]
            low, high = window or (np.percentile(finite, _PERCENTILES) if finite.size else (0, 1))
            if low == high:
                low = finite.min()
                high = finite.max()
            part -= low
            part /= (high - low) or 1
        return np.nan_to_num(values.clip(0, 1, out=values), copy=False).astype(np.float16)

    @property
    def shape_text(self) -> str:
        sides = self.shape if len(self.slices) > 1 else self.shape[1:]
        return "x".join(map(str, self.nifti.shape[:3] if self.nifti else sides))

    def write_mask(self, mask: NDArray[Any], folder: Path, name: str) -> Path:
        """Write `mask` into `folder` on this scan's own grid, as NIfTI, PNG or a TIFF stack, and return the file."""
        if self.nifti is None and len(mask) == 1 and mask.dtype in (np.uint8, np.uint16):
            write_atomic(path := folder / f"{name}.png", bytes(imagecodecs.png_encode(mask[0])))
            return path
        if self.nifti is None:
            tifffile.imwrite(content := io.BytesIO(), mask, photometric="rgb" if mask.ndim == 4 else "minisblack")
            write_atomic(path := folder / f"{name}.tif", content.getvalue())
            return path
        if mask.ndim == 4:
            raise UsageError(
                f"This model's masks are colours, which NIfTI can't hold. Give {name} as 2D images.",
                code="colours-in-nifti",
            )
        orientations = _nibabel().orientations
        back = orientations.ornt_transform(_RAS, orientations.io_orientation(self.nifti.affine))
        voxels = orientations.apply_orientation(np.moveaxis(mask, 0, self.axis), back).reshape(self.nifti.shape[:3])
        image = type(self.nifti)(voxels, self.nifti.affine, self.nifti.header, dtype=mask.dtype)
        image.header["cal_min"] = image.header["cal_max"] = 0
        image.header.extensions.clear()
        write_atomic(path := folder / f"{name}.nii.gz", gzip.compress(image.to_bytes(), 1, mtime=0))
        return path


@dataclass(frozen=True, kw_only=True)
class Reader:
    """The settings with which a run reads every scan. What it notices in the files is added to `remarks`.

    Attributes:
        axis: The axis of RAS along which volumes are sliced.
        background: The grey level behind transparent pixels.
        window: The intensities that span black to white. Images of fewer bits are stretched to its depth.
        enhanced: Whether an enhanced DICOM file is a volume in the patient. Otherwise its frames are a stack of pages.
    """

    remarks: Remarks
    axis: int
    background: int | None = None
    window: tuple[float, float] | None = None
    enhanced: bool = True

    def is_volume(self, path: Path) -> bool:
        """Return whether a path is a volume with patient coordinates: a NIfTI file, or a DICOM series."""
        if path.is_dir() or path.name.lower().endswith(NIFTI_ENDINGS):
            return True
        return self.enhanced and is_dicom(path) and dicom.is_enhanced_volume(path)

    def image(self, sources: Sources) -> Scan:
        """Read a case's image as one scan. Its channels may come from one file, or from one file each."""
        scans: list[Scan] = []
        for path in dict.fromkeys(path for path, _ in sources):
            channels = [channel for own, channel in sources if own == path]
            scan = read_volume(path, self.axis) if self.is_volume(path) else self._image_file(path)
            count = scan.slices.shape[1]
            if scan.nifti is not None or len(channels) > 1:
                if max(channels) >= count:
                    problem = f"{path} has {count} channel(s), counted from 0. Lower task.channel."
                    raise UsageError(problem, code="missing-channel")
                if len(channels) < count:
                    self.remarks.add("scan(s) have unread channels", path, "extra-channels", SEVERAL_CHANNELS)
                if channels != list(range(count)):
                    scan = replace(scan, slices=scan.slices[:, channels])
            elif len(sources) > 1 and count > 1:
                raise UsageError(f"{path} is one of several channels, so it must be grey.", code="channel-not-grey")
            if scans:
                require_same_grid(scans[0], sources[0][0], scan, path)
            scans.append(scan)
        if len(sources) == 1:
            return scans[0]
        return replace(scans[0], slices=np.concatenate([scan.slices for scan in scans], 1), modalities=True)

    def _image_file(self, path: Path) -> Scan:
        pages = [page.deepened(self.window) if self.window else page for page in read_pages(path)]
        remark_on_pages(path, pages, self.background, self.remarks)
        scan = stacked(path, [_opaque(page, self.background) for page in pages])
        is_measured = len(pages) == 1 and len(pages[0].spacing) == 2 and min(pages[0].spacing) > 0
        return replace(scan, spacing=(1, *pages[0].spacing) if is_measured else None)


def stacked(path: Path, pages: Sequence[NDArray[Any]]) -> Scan:
    """Join the pages of an image file, such as a multi-page TIFF, into the slices of one scan."""
    if len({page.shape for page in pages}) > 1:
        raise UsageError(
            f"The pages of {path} differ in size or colours, so they are no stack. Save each apart.",
            code="unlike-pages",
        )
    return Scan(np.stack(pages).transpose(0, 3, 1, 2))


def require_same_grid(image: Scan, image_path: Path, other: Scan, path: Path) -> None:
    if image.shape != other.shape or (image.nifti is None) != (other.nifti is None):
        shapes = f"{image_path} has the shape {image.shape_text}, and {path} has {other.shape_text}"
        raise UsageError(
            f"{shapes}. Resample one, and give both as volumes or both as 2D images.", code="shapes-differ"
        )
    if image.nifti:
        ours = _ras_affine(image.nifti)
        theirs = _ras_affine(other.nifti)
        if np.abs(ours - theirs).max() > _AFFINE_TOLERANCE * np.linalg.norm(ours[:3, :3], axis=0).min():
            raise UsageError(
                f"{image_path} and {path} have different affines. Resample the mask onto the image.",
                code="affines-differ",
            )


def read_volume(path: Path, axis: int) -> Scan:
    """Read all the channels of a NIfTI file, an enhanced DICOM file, or a folder with a DICOM series."""
    nibabel = _nibabel()
    with _reading_volume(path):
        if path.is_dir() or is_dicom(path):
            files = list(filter(is_dicom, without_litter(path))) if path.is_dir() else [path]
            nifti = nibabel.Nifti1Image(*dicom.read_series(path, files))
        else:
            nifti = nibabel.load(path, mmap=False)
            _check_header(nifti, path)
        voxels = np.asarray(nifti.dataobj).reshape(*(*nifti.shape, 1, 1)[:3], -1)
        turned = nibabel.apply_orientation(voxels, nibabel.io_orientation(nifti.affine))
    if turned.shape[axis] > 1 and 1 in turned.shape[:3]:  # a single slice is taken in its own plane
        axis = turned.shape.index(1)
    steps = np.linalg.norm(_ras_affine(nifti)[:3, :3], axis=0) * _MILLIMETRES.get(nifti.header["xyzt_units"] & 7, 1)
    spacing = (float(steps[axis]), *np.delete(steps, axis).tolist())
    return Scan(np.moveaxis(turned, (axis, 3), (0, 1)), nifti, axis, spacing=spacing)


def channels_in(path: Path) -> int:
    """Return how many channels a NIfTI file's header declares, or 1 for any other file."""
    if path.is_file() and path.name.lower().endswith(NIFTI_ENDINGS):
        with _reading_volume(path):
            return math.prod(_nibabel().load(path).shape[3:])
    return 1


@contextmanager
def _reading_volume(path: Path) -> Iterator[None]:
    nibabel = _nibabel()
    errors = (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError, zlib.error)
    try:
        yield
    except (OSError, EOFError, ValueError, nibabel.orientations.OrientationError, *errors) as error:
        reason = " ".join(str(error).split())
        raise UsageError(
            f"{path} is not a readable NIfTI file ({reason}). Replace or remove it.", code="unreadable-nifti"
        ) from None


def _check_header(nifti: Any, path: Path) -> None:
    """Refuse a NIfTI header that claims over 2^31 voxels or more than its file can hold, before allocating any."""
    dtype = nifti.get_data_dtype()
    count = math.prod(nifti.shape)
    if not 0 < count <= dicom.MOST_SAMPLES or dtype.kind not in "iuf":
        raise ValueError(f"it has {dtype} in the shape {nifti.shape}; the limit is 2^31 real numbers")
    if count * dtype.itemsize > path.stat().st_size * (_MAX_GZIP_RATIO if path.suffix.lower() == ".gz" else 1):
        raise ValueError(f"it is too short for the {count * dtype.itemsize:,} bytes that its header claims")


def _opaque(page: Page, background: int | None) -> NDArray[Any]:
    page = page._replace(values=page.measured)
    white = 255 if page.values.dtype == np.uint8 else np.nanmax(page.values)
    return page.over(None if background is None else background / 255 * white)


def _ras_affine(nifti: Any) -> NDArray[np.float64]:
    orientations = _nibabel().orientations
    return nifti.affine @ orientations.inv_ornt_aff(orientations.io_orientation(nifti.affine), (*nifti.shape, 1, 1)[:3])


def _nibabel() -> Any:
    return require("nibabel", extra="segmentation")
