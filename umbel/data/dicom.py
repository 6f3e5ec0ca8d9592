"""Reading DICOM images and series with pydicom. Headers name patients, so no message or log quotes a header's value."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from umbel.common.config.extras import require
from umbel.common.errors import UsageError

ENDINGS = (".dcm", ".dicom", ".ima")
MOST_SAMPLES = 1 << 31  # a file that claims more pixel values is refused before it is decoded
_PADDING = ("PixelPaddingValue", "PixelPaddingRangeLimit")  # the values outside the field of view
_UNEVEN = 0.1  # the share of the mean step between slices by which one step may differ from it
_USUAL_SHAPES = {"MONOCHROME1": "INVERSE", "MONOCHROME2": "IDENTITY"}  # the PresentationLUTShape that fits each
_OWN_SCALE = ("CT", "PT", "NM", "MR")  # their values are measurements, which don't grow with the bits that hold them
_GEOMETRY = (
    ("PlanePositionSequence", "ImagePositionPatient"),
    ("PlaneOrientationSequence", "ImageOrientationPatient"),
    ("PixelMeasuresSequence", "PixelSpacing"),
)
DISPUTED = "a PresentationLUTShape that contradicts the PhotometricInterpretation"


class Frames(NamedTuple):
    """A DICOM file's pixels in the modality's own unit, such as Hounsfield. Higher is brighter, and padding is NaN."""

    values: NDArray[Any]  # frame, row, column, colour
    full_range: tuple[float, float]  # the lowest and highest value that the file could store
    disputed: bool = False  # whether two of its fields disagree on which end is bright
    has_unit: bool = False  # whether a value means the same at any bit depth, as in CT
    spacing: tuple[float, ...] = ()  # between rows and between columns, in millimetres, if the file says


def read_frames(path: Path) -> Frames:
    with _opened(path) as dataset:
        return _frames(dataset, path)


def patient_and_study(path: Path) -> tuple[str, str]:
    """Return a file's PatientID and StudyInstanceUID, with "" for one that it lacks."""
    with _opened(path, stop_before_pixels=True) as dataset:
        return str(dataset.get("PatientID") or "").strip(), str(dataset.get("StudyInstanceUID") or "")


def is_one_series(paths: Sequence[Path]) -> bool:
    series = set()
    for path in paths:
        with _opened(path, stop_before_pixels=True) as dataset:
            series.add(dataset.get("SeriesInstanceUID"))
    return len(paths) > 1 and len(series) == 1


def is_enhanced_volume(path: Path) -> bool:
    """Return whether one file holds a whole series, with each frame's position in the patient."""
    with _opened(path, stop_before_pixels=True) as dataset:
        return _frame_count(dataset) > 1 and "ImagePositionPatient" in _group(dataset, 0, "PlanePositionSequence")


def read_series(folder: Path, paths: Sequence[Path]) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Assemble a series' frames into a volume. Return its voxels (column, row, slice, colour) and its affine to RAS.

    Slices are ordered by their position in the patient, not by their file names or instance numbers.
    """
    slices = []
    positions = []
    grids = []
    series = set()
    for path in paths:
        with _opened(path) as dataset:
            frames, _, disputed, *_ = _frames(dataset, path)
            if disputed:
                raise UsageError(f"{path} has {DISPUTED}. Convert the series to NIfTI.", code="disputed-dicom")
            for number, frame in enumerate(frames):
                position, turn, spacing = (_group(dataset, number, group).get(key) for group, key in _GEOMETRY)
                if not (position and turn and spacing):
                    raise UsageError(f"{path} has no position in the patient. Convert it to NIfTI.", code="not-a-slice")
                slices.append(frame)
                positions.append(np.array(position, float).reshape(3))
                grids.append(np.array([*turn, *spacing, *frame.shape], float))
            series.add(dataset.get("SeriesInstanceUID"))
    if len(series) > 1 or not np.allclose(grids, grids[0], atol=1e-3):
        raise UsageError(
            f"{folder} holds several series, or slices on other grids. Give each series its own folder.",
            code="several-series",
        )
    along_row, along_column = grids[0][:6].reshape(2, 3)
    normal = np.cross(along_row, along_column)
    order = np.argsort(np.array(positions) @ normal)
    steps = np.diff(np.array(positions)[order], axis=0)
    step = steps.mean(0) if len(steps) else normal
    if not step.any() or (np.linalg.norm(steps - step, axis=1) > _UNEVEN * np.linalg.norm(step)).any():
        raise UsageError(
            f"The slices in {folder} are not evenly spaced. One is missing, or is there twice.", code="uneven-slices"
        )
    affine = np.eye(4)
    affine[:3] = np.column_stack([along_row * grids[0][7], along_column * grids[0][6], step, positions[order[0]]])
    affine[:2] *= -1  # DICOM counts towards the left and the back
    return np.stack([slices[index] for index in order]).transpose(2, 1, 0, 3), affine


def _frames(dataset: Any, path: Path) -> Frames:
    pixels = require("pydicom.pixels", extra="dicom")
    if not any(key in dataset for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UsageError(
            f"{path} is a DICOM file with no image in it, such as a report or a plan. Remove it.",
            code="dicom-without-image",
        )
    if dataset.Rows * dataset.Columns * _frame_count(dataset) > MOST_SAMPLES:
        raise UsageError(f"{path} claims over 2^31 pixels. Replace or remove it.", code="too-large")
    values = _stored_values(dataset)
    kind = dataset.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, dataset)[..., :3]
    bits = 8 * values.itemsize if kind == "PALETTE COLOR" else dataset.get("BitsStored", 1)
    lowest = -(2 ** (bits - 1)) if values.dtype.kind == "i" else 0
    ends = np.array([lowest, lowest + 2**bits - 1], values.dtype)
    if not kind.startswith("MONOCHROME"):
        return Frames(values.reshape(-1, dataset.Rows, dataset.Columns, 3), (float(ends[0]), float(ends[1])))
    values = values.reshape(-1, dataset.Rows, dataset.Columns, 1)
    scales = [_group(dataset, number, "PixelValueTransformationSequence") for number in range(len(values))]
    ends = np.sort(pixels.apply_modality_lut(ends, scales[0]))
    plain = values.dtype == np.uint8 and ends.tolist() == [0, 255]
    if not plain:
        padding = [dataset[key].value for key in _PADDING if isinstance(dataset.get(key), int)]
        outside = (values >= min(padding)) & (values <= max(padding)) if padding else False
        pairs = zip(values, scales, strict=True)
        values = np.stack([pixels.apply_modality_lut(*pair).astype(np.float32) for pair in pairs])
        values = np.where(outside, np.float32("nan"), values)
    low, high = map(float, ends)
    if kind == "MONOCHROME1":  # in which more is darker
        values = 255 - values if plain else low + high - values
    usual = _USUAL_SHAPES.get(kind)
    has_unit = (low, high) != (0, 2**bits - 1) or dataset.get("Modality") in _OWN_SCALE
    spacing = tuple(map(float, dataset.get("PixelSpacing") or dataset.get("ImagerPixelSpacing") or ()))
    return Frames(values, (low, high), (dataset.get("PresentationLUTShape") or usual) != usual, has_unit, spacing)


def _stored_values(dataset: Any) -> NDArray[Any]:
    """Decode a file's pixels. None of the decoders that pydicom finds installed reads JPEG of 12 bits."""
    pydicom = require("pydicom", extra="dicom")
    if dataset.file_meta.TransferSyntaxUID != pydicom.uid.JPEGExtended12Bit or dataset.BitsStored <= 8:
        return dataset.pixel_array
    streams = pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=_frame_count(dataset))
    values = np.stack([imagecodecs.jpeg8_decode(stream) for stream in streams])
    unused = 16 - dataset.BitsStored
    return (values << unused).view(np.int16) >> unused if dataset.PixelRepresentation else values


def _frame_count(dataset: Any) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _group(dataset: Any, frame: int, name: str) -> Any:
    """Return the functional group in which an enhanced file keeps some of a frame's fields, or else the whole file."""
    own = dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    groups = [*own, *dataset.get("SharedFunctionalGroupsSequence", [])]
    return next((each for group in groups for each in group.get(name, [])), dataset)


@contextmanager
def _opened(path: Path, **options: bool) -> Iterator[Any]:
    """Open a DICOM file with pydicom's warnings, logs and error texts suppressed, since they can quote patient data."""
    pydicom = require("pydicom", extra="dicom")
    pydicom_logger = logging.getLogger("pydicom")
    level = pydicom_logger.level
    pydicom_logger.setLevel(logging.CRITICAL + 1)
    try:
        with warnings.catch_warnings(action="ignore"):
            dataset = pydicom.dcmread(path, force=True, **options)
            if "TransferSyntaxUID" not in dataset.file_meta:  # as old scanners write them
                dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
            yield dataset
    except UsageError:
        raise
    except Exception as error:  # pydicom and its decoders raise all kinds
        raise UsageError(
            f"{path} is not a readable DICOM image ({type(error).__name__}). It is damaged, or no installed decoder "
            "knows its compression. Replace or remove it.",
            code="unreadable-dicom",
        ) from None
    finally:
        pydicom_logger.setLevel(level)
