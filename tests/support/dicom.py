"""DICOM files as a scanner would write them, with a patient's name in each."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, generate_uid

SECRET = "Doe^Jane"


def write_dicom(path, stored, *, kind="MONOCHROME2", bits=12, **fields):
    dataset = pydicom.Dataset()
    dataset.update({"SOPClassUID": CTImageStorage, "PatientName": SECRET, "PatientID": SECRET, **fields})
    dataset.set_pixel_data(np.ascontiguousarray(stored), kind, bits)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, voxels, affine):
    """Each slice has a slope of its own, and neither the names nor the numbers follow the positions."""
    towards = np.diag([-1, -1, 1]) @ affine[:3]
    spacing = np.linalg.norm(towards[:, :3], axis=0)
    shared = {"SeriesInstanceUID": generate_uid(), "PixelSpacing": [spacing[1], spacing[0]], "RescaleIntercept": -1000}
    shared["ImageOrientationPatient"] = (towards[:, :2] / spacing[:2]).T.ravel().tolist()
    for number, depth in enumerate(np.random.default_rng(0).permutation(voxels.shape[2]).tolist()):
        slope = 1 / (1 + depth % 2)
        own = {"ImagePositionPatient": (towards @ [0, 0, depth, 1]).tolist(), "InstanceNumber": number}
        stored = ((voxels[:, :, depth].T + 1000) / slope).astype(np.uint16)
        write_dicom(folder / f"IM{number}", stored, RescaleSlope=slope, **own, **shared)
    return folder


def write_enhanced(path, voxels, affine):
    """Write the series of `write_series` as one enhanced file, whose frames are in no order."""

    def group(**sequences):
        outer = pydicom.Dataset()
        for name, fields in sequences.items():
            (inner := pydicom.Dataset()).update(fields)
            setattr(outer, f"{name}Sequence", [inner])
        return outer

    with TemporaryDirectory() as folder:
        files = [pydicom.dcmread(each) for each in sorted(write_series(Path(folder), voxels, affine).iterdir())]
    shared = group(
        PlaneOrientation={"ImageOrientationPatient": files[0].ImageOrientationPatient},
        PixelMeasures={"PixelSpacing": files[0].PixelSpacing},
    )
    own = [
        group(
            PlanePosition={"ImagePositionPatient": each.ImagePositionPatient},
            PixelValueTransformation={"RescaleSlope": each.RescaleSlope, "RescaleIntercept": each.RescaleIntercept},
        )
        for each in files
    ]
    stored = np.stack([each.pixel_array for each in files])
    return write_dicom(path, stored, SharedFunctionalGroupsSequence=[shared], PerFrameFunctionalGroupsSequence=own)
