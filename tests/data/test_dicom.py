"""DICOM's compressed and enhanced files give the same values as plain ones."""

from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest

from tests.support.dicom import write_dicom, write_enhanced, write_series
from tests.support.errors import raises
from tests.support.volumes import AFFINE, phantom
from umbel.data import dicom

RAMP = np.linspace(0, 4095, 16 * 24).reshape(16, 24).astype(np.uint16)


@pytest.mark.parametrize(
    ("stored", "fields"),
    [
        (RAMP, {}),
        (RAMP, {"kind": "MONOCHROME1"}),
        (np.stack([RAMP, RAMP[::-1]]), {"RescaleSlope": 2, "RescaleIntercept": -1024}),
        (np.repeat([-900, 700], 16 * 8).reshape(16, 16).astype(np.int16), {}),
    ],
    ids=["plain", "inverted", "two frames", "signed"],
)
def test_jpeg_of_twelve_bits_gives_the_values_that_were_compressed(stored, fields):
    dataset = pydicom.dcmread(plain := write_dicom(Path("plain.dcm"), stored, **fields))
    frames = stored.view(np.uint16).reshape(-1, *stored.shape[-2:]) & 4095
    streams = [bytes(imagecodecs.jpeg8_encode(frame, level=100, bitspersample=12)) for frame in frames]
    dataset.PixelData = pydicom.encaps.encapsulate(streams)
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGExtended12Bit
    dataset.save_as("packed.dcm")
    np.testing.assert_allclose(dicom.read_frames(Path("packed.dcm")).values, dicom.read_frames(plain).values, atol=4)


def test_a_scanners_own_jpeg_of_twelve_bits_is_close_to_its_jpeg_2000():
    samples = Path(pydicom.__file__).parent / "data" / "test_files"
    ours, theirs = (dicom.read_frames(samples / name).values for name in ("JPGExtended.dcm", "JPEG2000.dcm"))
    assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.95


def test_an_enhanced_file_is_the_volume_that_it_was_cut_from():
    voxels = phantom(0)[0] + 50 * np.arange(6)
    path = write_enhanced(Path("all.dcm"), voxels, AFFINE)
    found, affine = dicom.read_series(path, [path])
    np.testing.assert_array_equal(found[..., 0], voxels)
    np.testing.assert_allclose(affine, AFFINE)
    assert dicom.is_enhanced_volume(path)
    assert not dicom.is_enhanced_volume(write_series(Path("series"), voxels, AFFINE) / "IM0")


def test_frames_of_several_times_or_of_no_place_are_no_volume():
    path = write_enhanced(Path("all.dcm"), phantom(0)[0], AFFINE)
    with raises("uneven-slices"):
        dicom.read_series(path, [path, path])
    film = write_dicom(Path("film.dcm"), np.stack([RAMP, RAMP]))
    assert not dicom.is_enhanced_volume(film)
    with raises("not-a-slice"):
        dicom.read_series(film, [film])
