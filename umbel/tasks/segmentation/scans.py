"""NIfTI volumes and 2D pictures as stacks of slices, and masks written back onto their grids."""

import gzip
import io
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from umbel.common.config.extras import require
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.tasks.folders import open_picture
from umbel.tasks.segmentation.cases import NIFTI_ENDINGS, Case

MAX_VOXELS = 1 << 31
_PERCENTILES = (0.5, 99.5)
_AFFINE_TOLERANCE = 0.01  # of a voxel
_RAS = np.array([[0, 1], [1, 1], [2, 1]])


@dataclass(frozen=True)
class Scan:
    """An image or a mask as a stack of slices, with what is needed to write a mask on the same grid."""

    slices: NDArray[Any]  # slice, colour, row, column
    nifti: Any = None  # the file's own grid and header
    axis: int = 0  # of the volume once it is turned to RAS, along which it was sliced

    def normalised(self, window: tuple[float, float] | None) -> NDArray[np.float16]:
        """Return the slices scaled to between 0 and 1.

        No statistic spans cases, so nothing of one patient reaches another's input.
        """
        values = self.slices.astype(np.float32)
        low, high = window or np.percentile(values, _PERCENTILES)
        if low == high:
            low = values.min()
            high = values.max()
        values -= low
        values /= (high - low) or 1
        return values.clip(0, 1, out=values).astype(np.float16)

    def write_mask(self, mask: NDArray[Any], folder: Path, name: str) -> Path:
        """Write `mask` into `folder` on this scan's own grid, as NIfTI or PNG, and return the file's path."""
        if self.nifti is None:
            Image.fromarray(mask[0]).save(content := io.BytesIO(), "PNG")
            write_atomic(path := folder / f"{name}.png", content.getvalue())
            return path
        orientations = _nibabel().orientations
        back = orientations.ornt_transform(_RAS, orientations.io_orientation(self.nifti.affine))
        voxels = orientations.apply_orientation(np.moveaxis(mask, 0, self.axis), back).reshape(self.nifti.shape[:3])
        image = type(self.nifti)(voxels, self.nifti.affine, self.nifti.header, dtype=mask.dtype)
        image.header["cal_min"] = image.header["cal_max"] = 0
        image.header.extensions.clear()
        write_atomic(path := folder / f"{name}.nii.gz", gzip.compress(image.to_bytes(), 1, mtime=0))
        return path


def read_scan(path: Path, *, channel: int, axis: int, is_mask: bool = False) -> Scan:
    is_nifti = path.name.lower().endswith(NIFTI_ENDINGS)
    scan = _read_nifti(path, channel, axis) if is_nifti else _read_picture(path, is_mask)
    if not np.isfinite(scan.slices).all():
        raise UsageError(f"{path} has NaN or infinite voxels. Replace them, or remove the case.")
    return scan


def read_case(case: Case, *, axis: int, classes: int) -> tuple[Scan, NDArray[Any]]:
    """Read a case's image and labels, and check that their shapes and affines match."""
    image = read_scan(case.image, channel=case.channel, axis=axis)
    mask = read_scan(case.mask, channel=0, axis=axis, is_mask=True)
    labels = _labels(mask, case.mask, classes)
    shapes = ["x".join(map(str, s.nifti.shape[:3] if s.nifti else s.slices.shape[2:])) for s in (image, mask)]
    if labels.shape != image.slices[:, 0].shape or (image.nifti is None) != (mask.nifti is None):
        raise UsageError(f"{case.image} has the shape {shapes[0]}, and {case.mask} has {shapes[1]}. Resample the mask.")
    if image.nifti:
        ours = _turned_affine(image.nifti)
        theirs = _turned_affine(mask.nifti)
        if np.abs(ours - theirs).max() > _AFFINE_TOLERANCE * np.linalg.norm(ours[:3, :3], axis=0).min():
            raise UsageError(f"{case.image} and {case.mask} have different affines. Resample the mask onto the image.")
    return image, labels


def highest_label(case: Case) -> int:
    mask = read_scan(case.mask, channel=0, axis=0, is_mask=True)
    return int(_labels(mask, case.mask, 2**16 - 1).max())


def label_type(classes: int) -> type:
    return np.uint8 if classes < 256 else np.uint16


def _labels(mask: Scan, path: Path, classes: int) -> NDArray[Any]:
    values = mask.slices[:, 0]
    if (mask.slices != values[:, None]).any():
        raise UsageError(
            f"{path} is a colour picture. Save it in grey or with a palette, with a number for each class."
        )
    if mask.nifti is None and np.isin(values, (0, 255)).all():  # black and white
        values = values // 255
    if values.dtype.kind == "f":
        if np.abs(values - values.round()).max() > 0.01:
            raise UsageError(f"{path} holds fractions, so it is no mask. Resample masks by nearest neighbour.")
        values = values.round()
    if not 0 <= values.min() <= values.max() <= classes:
        stranger = values.min() if values.min() < 0 else values.max()
        raise UsageError(f"{path} has the label {int(stranger)}, and task.classes allows 0 to {classes}. Change one.")
    return values.astype(label_type(classes))


def _read_nifti(path: Path, channel: int, axis: int) -> Scan:
    nibabel = _nibabel()
    errors = (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError, zlib.error)
    try:
        nifti = nibabel.load(path, mmap=False)
        shape = (*nifti.shape, 1, 1)
        if not 0 < math.prod(shape) <= MAX_VOXELS or nifti.get_data_dtype().kind not in "iuf":
            raise ValueError(
                f"it has {nifti.get_data_dtype()} in the shape {nifti.shape}; the limit is 2^31 real numbers"
            )
        voxels = np.asarray(nifti.dataobj).reshape(*shape[:3], -1)
        if channel >= voxels.shape[3]:
            raise UsageError(f"{path} has {voxels.shape[3]} channel(s), counted from 0. Lower task.channel.")
        turned = nibabel.apply_orientation(voxels[..., channel], nibabel.io_orientation(nifti.affine))
    except (OSError, EOFError, ValueError, nibabel.orientations.OrientationError, *errors) as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"{path} is not a readable NIfTI file ({reason}). Replace or remove it.") from None
    if turned.shape[axis] > 1 and 1 in turned.shape:  # a single slice is taken in its own plane
        axis = turned.shape.index(1)
    return Scan(np.moveaxis(turned, axis, 0)[:, None], nifti, axis)


def _read_picture(path: Path, is_mask: bool) -> Scan:
    with open_picture(path) as picture:
        plain = picture.mode.startswith(("I", "F")) or picture.mode == "L" or (is_mask and picture.mode == "P")
        pixels = np.atleast_3d(np.asarray(picture if plain else picture.convert("RGB")))
    return Scan(pixels.transpose(2, 0, 1)[None])


def _turned_affine(nifti: Any) -> NDArray[np.float64]:
    orientations = _nibabel().orientations
    return nifti.affine @ orientations.inv_ornt_aff(orientations.io_orientation(nifti.affine), (*nifti.shape, 1, 1)[:3])


def _nibabel() -> Any:
    return require("nibabel", extra="segmentation")
