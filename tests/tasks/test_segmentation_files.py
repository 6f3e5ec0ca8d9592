"""Masks, scans and layouts as people have them."""

import gzip
from contextlib import nullcontext
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import umbel
from tests.support.dicom import write_dicom, write_enhanced, write_series
from tests.support.errors import logged, raises
from tests.support.volumes import AFFINE, phantom, save, tiny_sam, write_cases
from umbel.common.findings import Unsettled
from umbel.data.folders import Remarks
from umbel.tasks.segmentation import SegmentationTask
from umbel.tasks.segmentation.cases import find_images
from umbel.tasks.segmentation.scans import Reader

IMAGE, LABELS = phantom(0)
DISTANCE = np.hypot(*np.mgrid[-32:32, -32:32])
DISC = (DISTANCE < 22).astype(np.uint8)
RINGS = DISC + (DISTANCE < 12)
COLOURS = np.array([[0, 0, 0], [0, 0, 255], [255, 0, 0]], np.uint8)


def task_for(**keys):
    return SegmentationTask(path="data", **keys).for_new_run().resolved()


def stored_task(**keys):
    """A task as a run that began without the checks has it."""
    return SegmentationTask(path="data", **keys).resolved()


def stopped_by(code, *names):
    return raises(code, *names, kind=Unsettled) if code else nullcontext()


def image_case(name, mask, **options):
    for folder in ("data/images", "data/masks"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    Image.fromarray(40 + 100 * RINGS).save(f"data/images/{Path(name).stem}.png")
    (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(f"data/masks/{name}", **options)


def simulate(changes=None):
    task = {"name": "segmentation", "path": "data", "pretrained_path": tiny_sam(Path("sam")), "size": 16, "slices": 2}
    table = {"rounds": 1, "task": task, "clients": {"count": 1}, "evaluate": {"central": False}}
    return umbel.simulate(table, overrides=changes).folder


def smooth(values):
    return Image.fromarray(values).resize((256, 256), Image.Resampling.NEAREST).rotate(3).resize((64, 64))


@pytest.mark.parametrize(
    ("name", "mask", "truth", "labels", "agreement"),
    [
        ("a.png", 255 * DISC, DISC, (0, 255), 1),
        ("a.png", np.array([0, 85, 170], np.uint8)[RINGS], RINGS, (0, 85, 170), 1),
        ("a.png", np.array([0, 500, 7100], np.uint16)[RINGS], RINGS, (0, 500, 7100), 1),
        ("a.gif", np.array([0, 128, 255], np.uint8)[RINGS], RINGS, (0, 128, 255), 1),
        ("a.png", COLOURS[RINGS], RINGS, (0, "#0000ff", "#ff0000"), 1),
        ("a.png", np.dstack([0 * DISC] * 3 + [255 * DISC]), DISC, (0, 255), 1),
        ("a.jpg", 255 * DISC, DISC, (0, 255), 1),
        ("a.jpg", np.dstack([np.array([0, 128, 255], np.uint8)[RINGS]] * 3), RINGS, (0, 128, 255), 0.999),
        ("a.png", smooth(255 * DISC), DISC, (0, 255), 0.99),
    ],
    ids=["white", "scattered", "16 bits", "gif", "colours", "alpha", "jpeg", "jpeg of three", "resized"],
)
def test_values_become_classes_by_one_rule(name, mask, truth, labels, agreement):
    image_case(name, mask)
    task = task_for(accept=("unclear-labels", "soft-masks") if len(labels) > 2 and 255 in labels else ())
    assert (task.labels, task.classes) == (labels, len(labels) - 1)
    assert (task.load("train").examples[0].labels[:][0] == truth).mean() >= agreement


def test_a_case_that_lacks_a_class_has_the_same_mapping():
    image_case("a.gif", np.array([0, 128, 255], np.uint8)[RINGS])
    image_case("b.gif", 255 * DISC)
    np.testing.assert_array_equal(task_for(labels=(0, 128, 255)).load("train").examples[1].labels[:][0], 2 * DISC)


def test_a_run_without_labels_keeps_its_values_as_classes():
    image_case("a.png", 4 * DISC)
    assert task_for(classes=4).load("train").examples[0].present == (4,)


@pytest.mark.parametrize("first", [0, 1], ids=["with background", "without"])
def test_a_one_hot_mask_and_nan_outside_the_field_of_view(first):
    save(Path("data/images/a.nii.gz"), np.where(np.arange(20)[:, None, None] == 19, np.nan, IMAGE))
    save(Path("data/masks/a.nii.gz"), np.eye(3, dtype=np.float32)[LABELS][..., first:])
    (volume,) = task_for().load("train").examples
    np.testing.assert_array_equal(volume.labels[:], np.moveaxis(LABELS, 2, 0))
    assert (volume.pixels[:][:, 0, 19].max(), volume.pixels[:].max()) == (0, 1)


def test_void_is_neither_trained_on_nor_scored():
    image_case("a.png", np.where(RINGS == 2, 255, DISC).astype(np.uint8))
    task = task_for(size=64, augment=False, void=255)
    assert task.classes == 1

    class Right(torch.nn.Linear):  # but for the void, where it says what it is told to
        def forward(self, pixel_values, **_):
            said = torch.from_numpy(np.where(RINGS == 2, self.in_void, DISC)).long()
            return type("Output", (), {"pred_masks": 9.0 * torch.eye(2)[said].permute(2, 0, 1)[None, None]})

    examples = task.load("train").examples
    losses = []
    for Right.in_void in (0, 1):
        losses.append(float(task.loss(Right(1, 1), task.batch(examples, torch.tensor([0]), training=True))["loss"]))
        assert task.evaluate(Right(1, 1), [(examples, 1)])["dice"] == 1
    assert losses[0] == losses[1] < 0.01


@pytest.mark.parametrize(
    ("description", "classes", "void", "finding"),
    [
        (b'{"labels": {"background": 0, "disc": 1, "ignore": 2}}', 1, 2, ""),
        ('{"labels": {"background": "0", "ignore": "2"}}'.encode("utf-16"), 1, 2, ""),
        (b'{"labels": {"0": "background", "1": "disc", "2": "core"}}', 2, None, ""),
        (b'{"labels": {"ignore": 2,}}', 2, None, "unreadable-dataset-json"),
    ],
    ids=["nnU-Net", "from PowerShell", "Decathlon", "broken"],
)
def test_the_label_that_a_description_ignores_is_void(description, classes, void, finding):
    image_case("a.png", RINGS)
    Path("data/dataset.json").write_bytes(description)
    with stopped_by(finding):
        task_for()
    task = task_for(accept=(finding,))
    assert (task.classes, task.void) == (classes, void)


@pytest.mark.parametrize("values", [np.array([0, 85, 170], np.uint8), COLOURS], ids=["grey", "colours"])
def test_predictions_have_the_masks_own_values(values):
    image_case("a.png", values[RINGS])
    (path,) = umbel.predict(simulate({"train.lr": 0}), "data/images")
    predicted = np.asarray(Image.open(path))
    assert predicted.shape == values[RINGS].shape
    assert set(np.unique(predicted)) <= set(values.ravel())
    assert predicted.any()


@pytest.mark.parametrize(("counts", "stops"), [([3, 2, 9], True), ([1, 2, 3], False), ([13, 13, 12, 13], False)])
def test_masks_that_number_their_objects_stop_the_run(counts, stops):
    for name, count in enumerate(counts):
        mask = np.zeros(RINGS.shape, np.uint16)
        mask[10:20, 5 : 5 + count] = np.arange(1, count + 1)
        image_case(f"{name}.png", mask)
    with stopped_by("unclear-labels" if stops else ""):
        task_for()
    assert task_for(classes=max(counts)).labels is None


@pytest.mark.parametrize(
    ("pattern", "stops"),
    [
        *((each, True) for each in ("patient{}_{:04}", "p{}-slice_{}", "sub-{}_ses-{}_T1w", "patient{}_{}CH_ED")),
        *((each, False) for each in ("benign_{}{}", "a{}{}", "sub-{}{}_T1w", "case_{}{}", "{}{}_left")),
    ],
)
def test_slices_saved_as_cases_stop_the_run(pattern, stops):
    for number in range(4):
        image_case(pattern.format(*divmod(number, 2)) + ".png", DISC)
    with stopped_by("slices-as-cases" if stops else "", "task.provider_column"):
        task_for()
    assert len(stored_task(classes=1).load("train")) == 4


@pytest.mark.parametrize(
    ("rows", "code", "name"),
    [("1,a", "unknown-case", "'001'"), ("001,a\n001,a", "case-listed-twice", "'001'"), ("2,a", "unknown-case", "001")],
)
def test_a_row_that_fits_no_case_is_refused_with_the_cause(rows, code, name):
    image_case("001.png", DISC)
    Path("cases.csv").write_text(f"case_ids,patient\n{rows}\n")
    with raises(code, name, kind=umbel.UsageError):
        task_for(sites_path="cases.csv", provider_column="patient")


def test_a_tiff_stack_is_a_volume():
    for folder, voxels in (("images", IMAGE.astype(np.uint16)), ("masks", LABELS)):
        Path("data", folder).mkdir(parents=True)
        tifffile.imwrite(f"data/{folder}/a.tif", np.moveaxis(voxels, 2, 0))
    np.testing.assert_array_equal(task_for().load("train").examples[0].labels[:], np.moveaxis(LABELS, 2, 0))


def test_a_dicom_series_is_the_volume_that_it_was_cut_from():
    voxels = IMAGE + 50 * np.arange(6)
    series = write_series(Path("data/images/a/CT"), voxels, AFFINE)
    save(Path("data/masks/a.nii.gz"), LABELS)
    scan = Reader(axis=2, remarks=Remarks()).image(((series, 0),))
    np.testing.assert_array_equal(scan.slices[:, 0], np.moveaxis(voxels, 2, 0))
    (path,) = umbel.predict(simulate(), series)
    np.testing.assert_allclose(nibabel.load(path).affine, AFFINE)
    (series / "IM0").unlink()
    with raises("uneven-slices", "a/CT", kind=umbel.UsageError):
        task_for().load("train")


@pytest.mark.parametrize("apart", [False, True], ids=["one file", "a file each"])
def test_all_four_channels_reach_the_model(apart):
    channels = [IMAGE, 1e4 - 30 * IMAGE, IMAGE[::-1], IMAGE[:, ::-1]]
    save(Path("data/labelsTr/a.nii.gz"), LABELS)
    for name, voxels in (
        {f"a_000{n}": c for n, c in enumerate(channels)}.items() if apart else [("a", np.stack(channels, 3))]
    ):
        save(Path(f"data/imagesTr/{name}.nii.gz"), voxels)
    first = task_for(channel=0).load("train").examples[0].pixels[:]
    pixels = task_for().load("train").examples[0].pixels[:]
    np.testing.assert_allclose(pixels[:, :2], np.concatenate([first, 1 - first], 1), atol=2e-3)
    assert pixels.shape[1] == 4
    with stopped_by("extra-channels", "task.channels"):  # the keys as a coordinator with no data sends them
        SegmentationTask(path="data", classes=2, accept=()).load("train")
    run = simulate()
    assert len(umbel.predict(run, "data/imagesTr")) == 1


def test_one_patients_scans_are_one_provider_and_share_a_split(caplog):
    write_cases(Path("data"), range(13))
    Path("cases.csv").write_text("case_ids,Patient\n" + "".join(f"case{n},{n // 2}\n" for n in range(12)))
    task = task_for(sites_path="cases.csv", provider_column="patient", test_share=0.4)
    train, test = (task.load(split).providers for split in ("train", "test"))
    assert (len(train + test), len({*train, *test}), {*train} & {*test}) == (12, 6, set())
    assert logged(caplog, "unlisted-cases")[0].endswith(": case12.")


@pytest.mark.parametrize("pattern", ["{split}/{kind}", "{kind}/{split}", "north/{split}/{kind}"])
def test_split_folders_are_splits_and_not_sites(pattern):
    for number, split in enumerate(["Training", "val"]):
        save(Path("data", pattern.format(split=split, kind="images"), f"c{number}.nii"), IMAGE)
        save(Path("data", pattern.format(split=split, kind="labels"), f"c{number}_seg.nii"), LABELS)
    assert [[name[-2:] for name in task_for().load(split).providers] for split in ("train", "test")] == [["c0"], ["c1"]]


def test_a_misnamed_site_and_an_empty_mask_get_a_warning(caplog):
    write_cases(Path("data/north"), [0, 1])
    write_cases(Path("data/west"), [0], folders=("scans", "truth"))
    save(Path("data/north/labelsTr/case1.nii.gz"), 0 * LABELS)
    task_for().load("train")
    assert logged(caplog, "misplaced-scans")[0].startswith("2 ")
    assert "west/scans" in logged(caplog, "misplaced-scans")[0]
    assert logged(caplog, "empty-masks")[0].startswith("1 ")


def test_a_header_that_claims_more_than_its_file_holds_is_refused():
    write_cases(Path("data"), [0])
    header = nibabel.Nifti1Header()
    header.set_data_shape((500, 500, 500))
    Path("data/labelsTr/case0.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(99)))
    with raises("unreadable-nifti", "case0", "500,000,000", kind=umbel.UsageError):
        task_for()


@pytest.mark.parametrize("ground", [(68, 1, 84), (255, 255, 255)])
def test_a_background_that_is_not_black_is_no_class(ground):
    image_case("a.png", np.array([ground, (32, 144, 140), (253, 231, 36)], np.uint8)[RINGS])
    task = task_for()
    assert task.classes == 2
    assert np.array_equal(task.load("train").examples[0].labels[0:1][0], RINGS)


@pytest.mark.parametrize(
    ("masks", "proposal", "truth"),
    [
        ([255 - 255 * DISC], {"labels": [255, 0]}, DISC),
        ([np.array([255, 128, 0])[RINGS]], {"labels": [255, 0, 128]}, np.array([0, 2, 1])[RINGS]),
        ([np.array([0, 128, 255])[RINGS]], {"labels": [0, 128, 255]}, RINGS),
        ([np.array([0, 255, 1])[RINGS]], {"labels": [0, 1], "void": 255}, np.array([0, 2, 1])[RINGS]),
        ([255 * DISC, DISC], {"labels": [0, 1]}, DISC),
        ([np.array([255, 1, 2])[RINGS]], {"labels": [255, 1, 2]}, RINGS),
        ([np.broadcast_to(1 + (np.arange(64) > each), DISC.shape) for each in (9, 50)], {"labels": [2, 1]}, None),
    ],
    ids=["black on white", "optic disc", "three greys", "outlined", "two tools", "white ground", "no background"],
)
def test_values_with_two_readings_stop_the_run_and_the_proposed_keys_settle_it(masks, proposal, truth):
    for name, mask in enumerate(masks):
        image_case(f"{name}.png", mask.astype(np.uint8))
    with stopped_by("unclear-labels", *(f"task.{key} = {value}" for key, value in proposal.items())):
        task_for()
    labels = task_for(**proposal).load("train").examples[0].labels[:][0]
    np.testing.assert_array_equal(labels, 2 - masks[0] if truth is None else truth)


def test_a_white_mask_among_several_classes_is_not_taken_for_the_first():
    image_case("a.png", 255 * DISC)
    with stopped_by("white-as-one", "a.png"):
        task_for(labels=(0, 1, 2)).load("train")
    assert stored_task(labels=(0, 1, 2)).load("train").examples[0].present == (1,)


def test_an_enhanced_dicom_file_is_a_case_and_is_predicted_as_its_slices_are():
    write_enhanced(Path("data/images/a.dcm"), IMAGE, AFFINE)
    save(Path("data/masks/a.nii.gz"), LABELS)
    write_series(Path("new/plain"), IMAGE, AFFINE)
    write_enhanced(Path("new/in a folder/all.dcm"), IMAGE, AFFINE)
    write_enhanced(Path("new/alone.dcm"), IMAGE, AFFINE)
    first, *others = map(nibabel.load, umbel.predict(simulate(), "new"))
    assert [np.array_equal(each.dataobj, first.dataobj) for each in others] == [True, True]
    np.testing.assert_allclose([each.affine for each in others], [AFFINE, AFFINE])


def test_radiographs_of_unlike_depths_share_a_window():
    for name, bits in (("a", 12), ("b", 14)):
        write_dicom(Path(f"data/images/{name}.dcm"), (RINGS / 2 * (2**bits - 1)).astype(np.uint16), bits=bits)
        Path("data/masks").mkdir(exist_ok=True)
        Image.fromarray(DISC).save(f"data/masks/{name}.png")
    for task, brightest in ((task_for, [1, 1]), (stored_task, [0.25, 1])):
        volumes = task(window=(0, 16383)).load("train").examples
        assert [each.pixels[:].max() for each in volumes] == pytest.approx(brightest, abs=1e-3)


def test_palettes_that_disagree_with_other_masks_are_named():
    for name, order in (("a.png", [0, 1, 2]), ("b.png", [0, 2, 1])):
        indexed = Image.fromarray(np.array(order, np.uint8)[RINGS])
        indexed.putpalette(COLOURS[order].tobytes())
        image_case(name, indexed)
    with stopped_by("palettes-differ", "b.png"):
        task_for()
    image_case("b.png", COLOURS[RINGS])
    with raises("palette-and-colours", "b.png", kind=umbel.UsageError):
        task_for()


@pytest.mark.parametrize("ending", ["jpg", "png", "tif", "webp"])
def test_an_image_that_exif_turns_stops_the_run_if_its_mask_stays(ending):
    image_case("a.png", DISC)
    Path("data/images/a.png").unlink()
    (exif := Image.Exif())[274] = 3
    Image.fromarray(40 + 100 * RINGS).save(f"data/images/a.{ending}", exif=exif)
    with stopped_by("exif-differs"):
        task_for().load("train")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_stack_that_lists_only_its_first_slice_is_read_whole(dtype):
    stack = np.stack([RINGS, DISC, RINGS, DISC, 0 * DISC]).astype(dtype)
    for folder, values in (("images", 40 + 100 * stack), ("masks", stack)):
        Path("data", folder).mkdir(parents=True)
        tifffile.imwrite(f"data/{folder}/a.tif", values, imagej=True, truncate=True)
    assert np.array_equal(task_for().load("train").examples[0].labels[:], stack)


@pytest.mark.parametrize(
    ("name", "mask", "options", "finding"),
    [
        ("a.png", np.dstack([COLOURS[2 * (RINGS == 2)], 255 * DISC]), {}, "paint-lost"),
        ("a.png", np.dstack([COLOURS[RINGS], np.array([0, 100, 255], np.uint8)[RINGS]]), {}, "paint-lost"),
        ("a.png", np.dstack([COLOURS[RINGS], 255 * DISC]), {}, None),
        ("a.webp", RINGS, {}, "lossy-mask"),
        ("a.webp", RINGS, {"lossless": True}, None),
        ("a.tif", RINGS, {"compression": "jpeg"}, "lossy-mask"),
        ("a.tif", RINGS, {"tiffinfo": {262: 0}}, "inverted-mask"),
        ("a.tif", RINGS, {"compression": "tiff_lzw"}, None),
    ],
)
def test_a_mask_is_read_right_or_stops_a_new_run(name, mask, options, finding, caplog):
    image_case(name, mask, **options)
    with stopped_by(finding):
        labels = task_for().load("train").examples[0].labels[:]
        assert not caplog.text
        assert np.array_equal(labels[0], RINGS)
    assert len(stored_task().load("train")) == 1


@pytest.mark.parametrize(("patients", "providers"), [("aabbcc", 3), ("aaaaaa", 6)], ids=["ids", "anonymised"])
def test_dicom_cases_of_one_patient_share_a_split(patients, providers):
    for number, patient in enumerate(patients):
        write_dicom(Path(f"data/images/{number}.dcm"), DISC.astype(np.uint16), PatientID=patient)
        Path("data/masks").mkdir(exist_ok=True)
        Image.fromarray(DISC).save(f"data/masks/{number}.png")
    task = task_for(test_share=0.5)
    train, test = (set(task.load(split).providers) for split in ("train", "test"))
    assert (len(train | test), train & test) == (providers, set())
    assert len(set(stored_task(classes=1).load("train").providers)) == 6


@pytest.mark.parametrize(
    "scans", [["imaging"], ["a_t1", "a_t1ce", "a_t2", "a_flair"], ["a-t1n", "a-t1c", "a-t2w", "a-t2f"]], ids=str
)
def test_a_case_may_have_a_folder_of_its_own(scans):
    for number, name in enumerate(scans):
        save(Path(f"data/north/a/{name}.nii.gz"), np.roll(IMAGE, number, 0))
    save(Path("data/north/a/a_seg.nii.gz"), LABELS)
    (volume,) = task_for().load("train").examples
    assert (volume.name, volume.pixels.shape[1]) == ("north/a", len(scans))
    for number in range(len(scans)):
        np.testing.assert_array_equal(volume.pixels[:][:, number], np.roll(volume.pixels[:][:, 0], number, 1))
    if len(scans) > 1:
        found = find_images(Path("data/north"), range(4), Remarks())
        assert found == {"a": tuple((Path(f"data/north/a/{name}.nii.gz"), 0) for name in scans)}
    save(Path("data/north/a/liver.nii.gz"), LABELS)
    with raises("unclear-case-folder", "north/a", kind=umbel.UsageError):
        task_for()


@pytest.mark.parametrize(
    ("image", "mask"),
    [("{}_training", "1st_manual/{}_manual1"), ("img{}", "labels/label{}"), ("volume-{}", "masks/segmentation-{}")],
)
def test_a_mask_is_paired_with_the_image_that_has_its_number(image, mask):
    for number in (1, 11):
        for name in (f"images/{image}", mask):
            (path := Path("data", name.format(number) + ".png")).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.roll(DISC, number)).save(path)
    first, second = task_for().load("train").examples
    for volume in (first, second):
        np.testing.assert_array_equal(volume.pixels[:][:, 0], volume.labels[:])


def test_two_masks_of_one_image_are_refused():
    image_case("a.png", DISC)
    Image.fromarray(DISC).save("data/masks/a_seg.png")
    with raises("duplicate-case", "a_seg.png", kind=umbel.UsageError):
        task_for()
