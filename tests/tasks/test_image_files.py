"""Images and folders as people have them are read right, or left out with a warning."""

import logging
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom.pixels import apply_color_lut, apply_modality_lut

import umbel
from tests.support.dicom import SECRET, write_dicom
from tests.support.errors import logged, raises
from umbel.data.dicom import read_frames
from umbel.data.folders import Remarks
from umbel.data.images import image_size
from umbel.tasks.image import ImageTask
from umbel.tasks.image.pixels import Reading

RAMP = np.linspace(0, 1, 16 * 24).reshape(16, 24)
BYTES = (255 * RAMP).round().astype(np.uint8)
TWELVE = (4095 * RAMP).round().astype(np.uint16)
SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def task_for(root="data", **keys):
    return ImageTask(dataset="folder", path=root, **keys).resolved()


def read(name, write, **keys):
    (path := Path("data/train/a", name)).parent.mkdir(parents=True, exist_ok=True)
    write(path)
    return task_for(**keys).load("train").examples[0][0].double().numpy()


def write_images(*names):
    for name in names:
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(list(name.encode())).permutation(BYTES)).save(path)


def counted(caplog, code):
    """Return the count that starts the first warning with this code, and the subjects that end it."""
    message = logged(caplog, code)[0]
    return int(message.split()[0]), message.rpartition(": ")[2].removesuffix(".")


def simulate(changes=None):
    task = {"name": "image", "dataset": "folder", "path": "data", "hidden": [4]}
    return umbel.simulate({"rounds": 1, "task": task, "clients": {"count": 1}}, overrides=changes)


DEEP = {
    "12 bits.png": lambda path: Image.fromarray(TWELVE).save(path),
    "12 bits in colour.png": lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([TWELVE] * 3))),
    "narrow.png": lambda path: Image.fromarray(30_000 + np.arange(384, dtype=np.uint16).reshape(16, 24)).save(path),
    "big-endian.tif": lambda path: tifffile.imwrite(path, TWELVE, byteorder=">", compression="lzw"),
    "planes.tif": lambda path: tifffile.imwrite(
        path, np.stack([TWELVE] * 3), photometric="rgb", planarconfig="separate"
    ),
    "signed.tif": lambda path: tifffile.imwrite(path, TWELVE.astype(np.int16) - 1024),
    "floats.tif": lambda path: tifffile.imwrite(path, RAMP.astype(np.float32)),
    "doubles.tif": lambda path: tifffile.imwrite(path, RAMP * 6 - 3),
    "turned.tif": lambda path: tifffile.imwrite(path, np.rot90(TWELVE), extratags=[(274, "H", 1, 6)]),
    "ct.dcm": lambda path: write_dicom(path, TWELVE, RescaleSlope=2, RescaleIntercept=-1024),
    "IM0001": lambda path: write_dicom(path, 4095 - TWELVE, kind="MONOCHROME1"),
}


@pytest.mark.parametrize("name", DEEP)
def test_every_depth_keeps_all_its_levels(name):
    levels = read(name, DEEP[name])
    np.testing.assert_allclose(levels, np.broadcast_to(255 * RAMP, levels.shape), atol=0.05)
    assert len(np.unique(levels)) == RAMP.size


def test_all_sites_share_one_scale_and_the_run_stores_it():
    for site, values in (("dim", TWELVE // 4), ("bright", TWELVE)):
        for split in ("train", "test"):
            Path("data", site, split, site).mkdir(parents=True)
            Image.fromarray(values if split == "train" else values.T).save(Path("data", site, split, site, "1.png"))
    pixels = task_for().load("train").examples.tensors[0]
    assert pixels.amax((1, 2, 3)).tolist() == pytest.approx([255, 63.7], abs=0.1)
    given = {
        "task.classes": ["bright", "dim"],
        "task.layout": "*/{split}/{class}",
        "task.size": [4, 4],
        "task.channels": 1,
    }
    assert "4095" in (simulate(given).folder / "config.toml").read_text()


def test_a_run_without_the_new_keys_reads_as_it_did_and_says_what_is_lost(caplog):
    stored = {"classes": ["a"], "size": RAMP.shape, "channels": 1}
    np.testing.assert_array_equal(read("1.png", DEEP["12 bits.png"], **stored)[0], TWELVE >> 8)
    ink = Image.fromarray(np.dstack([0 * BYTES, BYTES]))
    assert not read("1.png", ink.save, **stored).any()
    assert "task.window" in logged(caplog, "bits-lost")[0]
    assert "task.background" in logged(caplog, "transparency-ignored")[0]
    assert logged(caplog, "blank-image")


@pytest.mark.parametrize("mode", ["LA", "RGBA"])
def test_what_is_transparent_is_white(mode):
    ink = Image.fromarray(np.dstack([0 * BYTES, BYTES])).convert(mode)
    np.testing.assert_array_equal(read("1.png", ink.save)[0], 255 - BYTES)


@pytest.mark.parametrize("name", ["1.tif", "1.gif", "1.png"])
def test_no_page_is_dropped_without_a_word(name, caplog):
    read(name, lambda path: Image.fromarray(BYTES).save(path, save_all=True, append_images=[Image.fromarray(~BYTES)]))
    assert counted(caplog, "extra-pages") == (1, f"data/train/a/{name}")


@pytest.mark.parametrize(
    "pattern",
    [
        ("Training/{}/1.png", "Testing/{}/1.png"),
        ("train/{}/1.png", "val/{}/1.png"),
        ("archive/set/train/{}/1.jfif", "archive/set/test/{}/more/1.png"),
        ("seg_train/seg_train/{}/1.png", "seg_test/seg_test/{}/1.png"),
        ("{}/train/1.png", "{}/test/1.png"),
    ],
    ids=str,
)
def test_the_usual_layouts_are_read(pattern, caplog):
    write_images(*(each.format(label) for each in pattern for label in ("cat", "dog")))
    task = task_for()
    assert (task.classes, [task.load(split).labels.tolist() for split in ("train", "test")]) == (
        ("cat", "dog"),
        [[0, 1]] * 2,
    )
    assert not caplog.text


def test_class_folders_alone_get_a_test_share():
    write_images(*(f"pets/{label}/{number}.png" for label in ("cat", "dog") for number in range(20)))
    assert "test_share = 0.2" in (simulate().folder / "config.toml").read_text()
    task = task_for(test_share=0.2)
    assert (task.classes, len(task.load("train")) + len(task.load("test"))) == (("cat", "dog"), 40)
    with raises("no-train-folder", "task.test_share", kind=umbel.UsageError):
        task_for().load("train")


def test_every_site_is_read_and_two_may_have_a_patient_001(caplog):
    caplog.set_level(logging.INFO)
    write_images("north/train/a/001/1.png", "north/train/b/002/1.png", "west/Training/a/001/1.png", "west/test/a/1.png")
    run = simulate({"clients.partition": "natural", "task.providers": "folders"})
    assert run.metrics[-1]["clients"] == 2
    assert "north: 2 examples; a 1, b 1" in caplog.text
    assert any("'b'" in each and "west" in each for each in logged(caplog, "class-missing-at-site"))
    assert Image.open(run.folder / "checkpoint/contact-sheet.png").width > 100


@pytest.mark.parametrize("sites", [[""], ["north/", "west/"]], ids=["pooled", "at sites"])
def test_classes_above_the_splits_with_patients_below(sites):
    patients = ("benign/train/p1", "benign/test/p2", "malign/train/p1", "malign/train/p3", "malign/test/p4")
    write_images(*(f"{site}{patient}/1.png" for site in sites for patient in patients))
    found = task_for(providers="folders")
    for task in (found, ImageTask(**found.model_dump())):  # the second reads as a stored run does
        train = task.load("train")
        assert (task.classes, train.labels.tolist()) == (("benign", "malign"), [0, 1, 1] * len(sites))
        assert len(set(train.providers)) == 2 * len(sites)
        assert task.load("test").labels.tolist() == [0, 1] * len(sites)


def test_in_a_stored_run_sites_that_share_no_class_stay_sites_unless_they_are_its_classes():
    write_images("a/train/x/1.png", "a/train/y/1.png", "b/train/z/1.png")
    assert task_for().classes == ("x", "y", "z")
    assert task_for(classes=["a", "b"]).load("train").labels.tolist() == [0, 0, 1]


def test_sites_may_be_numbered_as_the_classes_are():
    write_images(*(f"{site}/{split}/{label}/1.png" for site in "01" for split in ("train", "test") for label in "012"))
    assert task_for(classes=["0", "1"], other_classes="skip").load("train").labels.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("kind", "shape", "warned"),
    [
        ("MONOCHROME1", "INVERSE", False),
        ("MONOCHROME2", "IDENTITY", False),
        ("MONOCHROME2", "", False),
        ("MONOCHROME1", "IDENTITY", True),
        ("MONOCHROME2", "INVERSE", True),
    ],
)
def test_a_header_that_disagrees_on_which_end_is_bright_is_warned_of(kind, shape, warned, caplog):
    levels = read("a.dcm", lambda path: write_dicom(path, TWELVE, kind=kind, PresentationLUTShape=shape))
    assert (levels[0, 0, 0] > levels[0, -1, -1]) == (kind == "MONOCHROME1")
    assert bool(logged(caplog, "disputed-polarity")) == warned


@pytest.mark.parametrize(
    ("fields", "keys", "share"),
    [
        ({}, {"accept": ()}, 1),
        ({"kind": "MONOCHROME1"}, {"accept": (), "window": (0, 16383)}, 1),
        ({"Modality": "CT"}, {"accept": ()}, 0.25),
        ({}, {"window": (0, 16383)}, 0.25),
    ],
    ids=["found", "given", "with a unit", "a stored run"],
)
def test_scanners_of_unlike_depths_land_on_one_scale(fields, keys, share):
    for site, bits in (("north", 12), ("west", 14)):
        stored = (RAMP * (2**bits - 1)).astype(np.uint16)
        write_dicom(Path(f"data/{site}/train/a/1.dcm"), stored, bits=bits, **fields)
    north, west = task_for(**keys).load("train").examples.tensors[0]
    np.testing.assert_allclose(north, share * west, atol=0.1)


def test_a_scanner_that_declares_more_bits_than_it_uses_is_not_dimmed():
    for site, bits in (("north", 12), ("west", 16)):
        write_dicom(Path(f"data/{site}/train/a/1.dcm"), TWELVE, bits=bits)
    north, west = task_for(accept=()).load("train").examples.tensors[0]
    np.testing.assert_array_equal(north, west)


def test_a_copy_of_the_classes_beside_them_is_no_class(caplog):
    write_images("cells/ill/1.png", "cells/well/1.png", "cells/cells/ill/1.png", "cells/cells/well/1.png")
    task = task_for(test_share=0)
    assert (task.classes, task.load("train").labels.tolist()) == (("ill", "well"), [0, 1])
    assert counted(caplog, "copy-of-classes") == (2, "cells")


def test_providers_and_sites_that_differ_only_in_spelling_are_warned_of(caplog):
    write_images("York/train/a/Acme Ltd/1.png", "York/train/b/ACME  LTD/1.png", "york/train/a/Bell/1.png")
    simulate({"task.providers": "folders", "evaluate.central": False})
    warnings = logged(caplog, "names-alike")
    assert any("ACME  LTD, Acme Ltd" in each and "providers" in each for each in warnings)
    assert any("York, york" in each and "sites" in each for each in warnings)


def test_what_is_left_out_is_counted_and_named(caplog):
    write_images("north/train/a/1.png", "north/train/loose.png", "west/learning/a/1.png", "west/learning/a/2.png")
    Path("data/north/train/a/2.heic").write_bytes(b"0")
    assert len(task_for().load("train")) == 1
    assert counted(caplog, "misplaced-images") == (3, "data/north/train, data/west/learning/a")
    assert counted(caplog, "unknown-format") == (1, "data/north/train/a/2.heic")


def test_an_error_shows_what_was_found_beside_what_was_expected():
    write_images("train/cat.1.png", "test/2.png")
    with raises("no-images", "train/CLASS/", "test/, train/", kind=umbel.UsageError):
        task_for()


@pytest.mark.parametrize(
    "name",
    [
        *("CT_small", "MR_small", "MR_small_implicit", "MR_small_bigendian", "MR_small_RLE", "MR_small_jp2klossless"),
        *("MR_small_jpeg_ls_lossless", "SC_rgb_jpeg_gdcm", "SC_rgb_small_odd", "SC_rgb_rle_2frame", "examples_palette"),
        *("examples_ybr_color", "examples_overlay", "image_dfl", "rtdose", "liver_1frame"),
    ],
)
def test_pydicoms_samples_agree_with_its_own_reading(name):
    dataset = pydicom.dcmread(SAMPLES / f"{name}.dcm")
    expected = (apply_color_lut if "palette" in name else apply_modality_lut)(dataset.pixel_array, dataset)
    np.testing.assert_array_equal(read_frames(SAMPLES / f"{name}.dcm").values.reshape(expected.shape), expected)


def test_no_header_field_reaches_a_message(caplog, recwarn):
    caplog.set_level(logging.DEBUG)
    path = write_dicom(Path("data/train/a/1.dcm"), TWELVE)
    path.write_bytes(path.read_bytes().replace(b"MONOCHROME2 ", SECRET.encode().ljust(12)))
    with raises("unreadable-dicom", "1.dcm", kind=umbel.UsageError) as error:
        task_for()
    assert SECRET not in f"{error.value} {error.value.__cause__} {caplog.text} {[str(w.message) for w in recwarn]}"
    shutil.copy(SAMPLES / "rtplan.dcm", path)
    with raises("dicom-without-image", "1.dcm", kind=umbel.UsageError):
        task_for()


def test_padding_is_black_and_no_part_of_the_window():
    stored = np.where(RAMP < 0.1, -32768, 2000 * RAMP - 1000).astype(np.int16)
    levels = read("a.dcm", lambda path: write_dicom(path, stored, bits=16, PixelPaddingValue=-32768))[0]
    assert not levels[RAMP < 0.1].any()
    assert levels[RAMP >= 0.1] == pytest.approx(np.linspace(0, 255, (RAMP >= 0.1).sum()), abs=0.5)


def test_a_patient_in_both_splits_is_refused():
    write_images("train/a/p1/1.png", "train/b/p2/1.png", "test/a/p1/2.png")
    with raises("patient-in-both-splits", "p1", kind=umbel.UsageError):
        task_for(providers="folders").load("test")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("ending", ["tif", "png"])
def test_each_orientation_is_turned_upright(orientation, ending):
    turned = [BYTES, BYTES[:, ::-1], BYTES[::-1, ::-1], BYTES[::-1]]
    stored = [*turned, *(each.T for each in turned)][orientation - 1]
    (exif := Image.Exif())[274] = orientation
    assert (read(f"a.{ending}", lambda path: Image.fromarray(stored).save(path, exif=exif))[0] == BYTES).all()
    assert image_size(Path(f"data/train/a/a.{ending}")) == (24, 16)


@pytest.mark.parametrize("top", [4095, 65535])
@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.ppm", lambda values: b"P6\n24 16\n65535\n" + values.astype(">u2").tobytes()),
        ("a.jp2", lambda values: imagecodecs.jpeg2k_encode(values, level=0, codecformat="jp2")),
    ],
)
def test_deep_colours_keep_their_levels(name, encode, top):
    shares = np.dstack([RAMP, 1 - RAMP, RAMP / 2])
    pixels = read(name, lambda path: path.write_bytes(encode((top * shares).round().astype(np.uint16))))
    np.testing.assert_allclose(pixels.transpose(1, 2, 0), 255 * shares, atol=0.05)


def test_a_run_without_a_window_reads_a_deep_ppm_as_pillow_does():
    Path("a.ppm").write_bytes(b"P6\n24 16\n4095\n" + np.dstack([TWELVE] * 3).astype(">u2").tobytes())
    pixels = Reading((3, 16, 24), None, None).read(Path("a.ppm"), Remarks())
    assert (pixels.permute(1, 2, 0).numpy() == np.asarray(Image.open("a.ppm"))).all()


def test_a_grey_pgm_of_twelve_bits_keeps_its_levels():
    pixels = read("a.pgm", lambda path: path.write_bytes(b"P5\n24 16\n4095\n" + TWELVE.astype(">u2").tobytes()))
    np.testing.assert_allclose(pixels[0], 255 * RAMP, atol=0.05)


def test_a_declared_lack_of_data_is_no_part_of_the_window():
    values = np.where(RAMP == 0, -9999, RAMP).astype(np.float32)
    pixels = read("a.tif", lambda path: tifffile.imwrite(path, values, extratags=[(42113, "s", 0, "-9999")]))
    np.testing.assert_allclose(pixels[0], 255 * RAMP, atol=1e-3)


def test_the_transparent_value_of_a_deep_png_is_white():
    pixels = read("a.png", lambda path: Image.fromarray(TWELVE).save(path, transparency=0))
    np.testing.assert_allclose(pixels[0], np.where(TWELVE, 255 * RAMP, 255), atol=0.05)


def test_three_grey_bands_are_three_colours():
    bands = np.stack([BYTES, 255 - BYTES, BYTES // 2])
    options = {"photometric": "minisblack", "planarconfig": "separate"}
    assert (read("a.tif", lambda path: tifffile.imwrite(path, bands, **options)) == bands).all()


def test_floats_that_ask_to_be_inverted_are_warned_of(caplog):
    read("a.tif", lambda path: tifffile.imwrite(path, RAMP.astype(np.float32), photometric="miniswhite"))
    assert logged(caplog, "inversion-ignored")


def test_a_systems_own_folders_hold_no_examples():
    write_images("cat/1.png", "dog/1.png", "cat/@eaDir/1.png/THUMB.png", "$RECYCLE.BIN/S-1/1.png")
    task = task_for(test_share=0)
    assert (task.classes, len(task.load("train"))) == (("cat", "dog"), 2)
