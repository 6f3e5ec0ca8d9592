import shutil
import tracemalloc
import unicodedata

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.errors import raises
from tests.support.volumes import AFFINE, phantom, save, write_cases
from umbel import UsageError
from umbel.tasks.segmentation import SegmentationTask
from umbel.tasks.segmentation.scans import read_volume

IMAGE, LABELS = phantom(0)


def load(root, split="train", **keys):
    return SegmentationTask(path=root, **{"classes": 2} | keys).load(split)


def arrays(data):
    return [array[:].astype(float) for volume in data.examples for array in (volume.pixels, volume.labels)]


def turned(voxels, orientation=((2, -1), (0, 1), (1, -1))):
    image = nibabel.Nifti1Image(voxels, AFFINE).as_reoriented(np.array(orientation))
    return np.asarray(image.dataobj), image.affine


@pytest.mark.parametrize(
    ("name", "image", "mask", "keys"),
    [
        ("a.nii", (IMAGE.astype(np.uint8),), (LABELS.astype(np.float32),), {}),
        ("a.NII.GZ", (IMAGE.astype(np.float64) * 1e4 - 1e6,), (LABELS.astype(np.int16),), {}),
        ("a_0000.nii.gz", turned(IMAGE), turned(LABELS), {}),
        ("a_0001.nii.gz", turned(IMAGE), (LABELS[..., None],), {"channel": 1}),
        ("a.nii.gz", (np.stack([IMAGE * 0, IMAGE], axis=3),), (LABELS,), {"channel": 1}),
    ],
)
def test_dtypes_ranges_orientations_channels_and_litter_make_no_difference(tmp_path, name, image, mask, keys):
    root = tmp_path / "my data"
    save(root / "imagesTr" / name, *image)
    save(root / "labelsTr" / "a.nii.gz", *mask)
    save(root / "imagesTs" / "unlabelled.nii.gz", IMAGE)
    for litter in ("imagesTr/._a.nii.gz", "labelsTr/.DS_Store", "imagesTr/Thumbs.db"):
        (root / litter).write_bytes(b"litter")
    clean = arrays(load(write_cases(tmp_path / "clean", [0])))
    for found, wanted in zip(arrays(load(root, **keys)), clean, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-3)
    assert load(root, "test", **keys) is None


@pytest.mark.parametrize(
    ("spoil", "code", "names"),
    [
        (lambda image, mask: mask.unlink(), "missing-mask", []),
        (lambda image, mask: image.unlink(), "missing-image", []),
        (lambda image, mask: save(mask, LABELS[1:]), "shapes-differ", ["20x24x6", "19x24x6"]),
        (lambda image, mask: save(mask, LABELS, AFFINE + np.eye(4, k=3)), "affines-differ", []),
        (lambda image, mask: save(mask, LABELS * 2), "unknown-label", ["label 4"]),
        (lambda image, mask: save(mask, LABELS / 3), "fractional-mask", []),
        (lambda image, mask: image.write_bytes(image.read_bytes()[:-200]), "unreadable-nifti", []),
        (lambda image, mask: mask.write_text("nothing"), "unreadable-nifti", []),
        (lambda image, mask: mask.write_bytes(b""), "unreadable-nifti", []),
        (lambda image, mask: save(image.with_suffix(""), IMAGE), "duplicate-case", []),
    ],
)
def test_a_bad_case_is_named(tmp_path, spoil, code, names):
    write_cases(tmp_path, range(3))
    spoil(tmp_path / "imagesTr/case1.nii.gz", tmp_path / "labelsTr/case1.nii.gz")
    with raises(code, "case1.nii", *names, kind=UsageError):
        load(tmp_path)


def test_thin_flat_and_empty_volumes_give_a_batch(tmp_path):
    cases = {
        "thin": phantom(0, (20, 24, 2)),
        "flat": (IMAGE[:, :, 0], LABELS[:, :, 0]),
        "empty": (IMAGE * 0, LABELS * 0),
    }
    for name, (image, labels) in cases.items():
        save(tmp_path / f"imagesTr/{name}.nii", image)
        save(tmp_path / f"labelsTr/{name}.nii", labels)
    pixels, labels = SegmentationTask(size=30).batch(load(tmp_path).examples, torch.arange(3), training=True)
    assert (pixels.shape, labels.shape, bool(pixels.isfinite().all())) == ((5 + 1 + 2, 3, 32, 32), (8, 32, 32), True)


def test_augmentation_moves_the_image_and_its_mask_together(tmp_path):
    examples, indices = load(write_cases(tmp_path, [0])).examples, torch.zeros(20, dtype=torch.long)
    torch.manual_seed(0)
    pixels, labels = SegmentationTask(size=96, slices=1).batch(examples, indices, training=True)
    assert not torch.equal(labels[0], labels[1])
    assert (torch.bucketize(pixels[:, 0].contiguous(), torch.tensor([0.25, 0.72])) == labels).float().mean() > 0.95


def test_sites_come_from_folders_or_from_a_table_as_a_spreadsheet_saves_it(tmp_path):
    write_cases(tmp_path / "by site" / unicodedata.normalize("NFD", "Zürich"), [0, 1])
    write_cases(tmp_path / "by site" / "Bern", [0])
    assert load(tmp_path / "by site").sites == ["Bern", "Zürich", "Zürich"]
    root, table = write_cases(tmp_path / "pooled", range(4), suffix="_0000"), tmp_path / "sites.csv"
    rows = [
        "",
        "Case IDs; site_ids;train_test_split;note",
        "case0;Zürich;Train;",
        ";;;",
        "case2;Bern;test;",
        "case3; Bern;train;x",
    ]
    table.write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    assert load(root, sites_path=table).providers == ["Zürich/case0", "Bern/case3"]
    assert load(root, "test", sites_path=table).providers == ["Bern/case2"]
    bad_rows = {
        "case9;Bern;train": "unknown-case",
        "case1;Bern;maybe": "no-site-or-split",
        "case0;Bern;test": "case-listed-twice",
        "case1": "ragged-row",
    }
    for row, code in bad_rows.items():
        table.write_text("\n".join([*rows, row]))
        with raises(code, "sites.csv, line 7", kind=UsageError):
            load(root, sites_path=table)


def test_a_case_keeps_its_split_whoever_else_is_there(tmp_path):
    few, many = write_cases(tmp_path / "few", range(8)), write_cases(tmp_path / "many", range(16))
    train, test = (set(load(many, split, test_share=0.4).providers) for split in ("train", "test"))
    assert (len(train | test), train & test) == (16, set())
    assert set(load(few, "test", test_share=0.4).providers) < test


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "1"])
def test_2d_images_with_png_masks_work(tmp_path, mode):
    labels = LABELS[:, :, 0].clip(0, 1 if mode == "1" else 2)
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    Image.fromarray(IMAGE[:, :, 0].astype(np.uint8)).convert("RGBA").save(tmp_path / "images/a.TIF")
    mask = Image.fromarray(labels.astype(bool) if mode == "1" else labels)
    if mode == "P":
        mask.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    mask.convert(mode).save(tmp_path / "masks/a.png")
    np.testing.assert_array_equal(load(tmp_path).examples[0].labels[:][0], labels)
    assert SegmentationTask(path=tmp_path).resolved().classes == labels.max()


@pytest.mark.parametrize("axis", range(3))
def test_a_mask_goes_back_onto_the_inputs_own_grid(tmp_path, axis):
    voxels, affine = turned(LABELS)
    scan = read_volume(save(tmp_path / "in.nii", voxels.astype(np.float32), affine), axis)
    written = nibabel.load(scan.write_mask(scan.slices[:, 0].astype(np.uint8), tmp_path, "out"))
    np.testing.assert_array_equal(np.asarray(written.dataobj), voxels, strict=True)
    np.testing.assert_array_equal(written.affine, affine)


def test_memory_does_not_grow_with_the_volumes(tmp_path):
    image, labels = phantom(0, (100, 100, 20))
    save(tmp_path / "imagesTr/0.nii", image)
    save(tmp_path / "labelsTr/0.nii", labels)
    for folder in ("imagesTr", "labelsTr"):
        for number in range(1, 40):
            shutil.copy(tmp_path / folder / "0.nii", tmp_path / folder / f"{number}.nii")
    tracemalloc.start()
    data = load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(data), peak < 8 * image.nbytes) == (40, True)


def test_sites_can_share_one_test_split(tmp_path):
    write_cases(write_cases(tmp_path / "Bern", [0]).parent, [1], folders=("imagesTs", "labelsTs"))
    assert (load(tmp_path).providers, load(tmp_path, "test").providers) == (["Bern/case0"], ["case1"])
