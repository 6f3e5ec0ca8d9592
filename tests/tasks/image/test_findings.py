"""A folder of images gives the right classes, sites and patients, or stops the run and says what to set."""

import itertools
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import umbel
from tests.support import hospitals
from tests.support.errors import logged, raises
from tests.support.images import new_task, write_images
from umbel.tasks.image import ImageTask

SPLITS = ("train", "test")
CLASSES = ("ill", "well")
EXPERIMENT = {"rounds": 1, "task": {"name": "image", "dataset": "folder", "path": "data", "hidden": [4]}}
EXPERIMENT |= {"clients": {"count": 2}, "simulation": {"engine": "local"}}


def write_study(pattern):
    """Write two images for each patient and class, and return each file's true class, patient and site."""
    truth = {}
    for patient, label, image in itertools.product(range(24), CLASSES, range(2)):
        split, site = SPLITS[patient % 3 == 0], ("north", "south")[patient % 2]
        name = f"{label}{patient}x{image}"
        path = pattern.format(split=split, site=site, patient=f"p{patient}", name=name, **{"class": label})
        write_images(path)
        truth[Path(path).name] = label, f"p{patient}", site
    return truth


def assert_read_as(truth, task, pattern):
    seen, patients = [], []
    for split in SPLITS:
        data = task.load(split)
        names = [each.rpartition("/")[2] for each in data.ids]
        labels, owners, sites = map(list, zip(*(truth[name] for name in names), strict=True))
        assert [task.classes[number] for number in data.labels] == labels
        assert data.providers == (owners if "{patient}" in pattern else None)
        assert data.sites == (sites if "{site}" in pattern else None)
        seen += names
        patients.append(set(data.providers or ()))
    assert sorted(seen) == sorted(truth)
    assert not patients[0] & patients[1]


@pytest.mark.parametrize(
    "pattern",
    [
        "{class}/{name}.png",
        "archive/{class}/images/{name}.png",
        "{split}/{class}/{name}.png",
        "{split}/{class}/{patient}/{name}.png",
        "{split}/{class}/{patient}/series 1/{name}.png",
        "{class}/{split}/{name}.png",
        "{class}/{split}/{patient}/{name}.png",
        "{site}/{split}/{class}/{patient}/{name}.png",
        "{site}/{class}/{split}/{name}.png",
    ],
)
def test_a_layout_with_one_reading_needs_no_key(pattern):
    assert_read_as(write_study(pattern), new_task(), pattern)


@pytest.mark.parametrize(
    ("folders", "layout"),
    [
        ("{site}/{class}", "{site}/{class}"),
        ("{class}/{site}", "{class}/{site}"),
        ("{patient}/{class}", "{patient}/{class}"),
        ("{class}/{patient}", "{class}/{patient}"),
        ("{split}/{site}/{class}", "{split}/{site}/{class}"),
        ("{split}/{patient}/{class}", "{split}/{patient}/{class}"),
        ("{class}/images/{patient}", "{class}/*/{patient}"),
    ],
)
def test_a_layout_with_two_readings_stops_and_proposes_the_right_one(folders, layout):
    truth = write_study(folders + "/{name}.png")
    with raises("two-layouts", f'"{layout}"'):
        new_task()
    assert_read_as(truth, new_task(layout=layout), layout)


def test_a_layout_can_take_the_class_and_the_patient_from_the_files_name():
    truth = write_study("{patient}_{class}_{name}.png")
    assert_read_as(truth, new_task(layout="{patient}_{class}_*"), "{patient}")
    for wrong in ("{site}", "{class}/{class}", "{class}/{ward}"):
        with raises("invalid-setting", "task.layout"):
            umbel.simulate(EXPERIMENT, overrides={"task.layout": wrong})


def test_known_classes_settle_a_layout_or_show_that_it_is_another():
    truth = write_study("{class}/{patient}/{name}.png")
    assert_read_as(truth, new_task(classes=CLASSES), "{patient}")
    with raises("two-layouts"):
        new_task(classes=["p1", "p2"])


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("one-class", ["images/1.png", "images/2.png"]),
        ("one-class", ["images/1.png", "masks/1.png"]),
        ("one-class", ["train/a/1.png", "test/a/2.png", "test/b/3.png"]),
        ("two-layouts", ["train/1.png", "test/2.png", "example.png"]),
        ("two-layouts", ["a/train/x/1.png", "a/train/y/1.png", "b/train/z/1.png"]),
        (
            "classes-alike",
            ["north/train/Ill/1.png", "south/train/ill/1.png", "north/train/x/1.png", "south/train/x/1.png"],
        ),
        ("two-layouts", ["Patient 1/1.png", "Patient 2/1.png"]),
        ("patients-unused", ["a/patient1_1.png", "a/patient1_2.png", "b/patient2_1.png"]),
        ("combined-classes", ["mass/1.png", "mass|effusion/1.png"]),
        ("combined-classes", ["mass/1.png", "effusion/1.png", "mass+effusion/1.png"]),
        ("most-left-out", [*(f"a/train/{number}.png" for number in range(5)), "a/train/x/1.png", "a/train/y/1.png"]),
        (
            "class-in-one-split",
            [f"{label}/{label * 2}{kind}/1.png" for label in "ab" for kind in range(12 if label == "a" else 1)],
        ),
    ],
)
def test_what_could_give_a_wrong_result_stops_a_new_run(code, names):
    write_images(*names)
    with raises(code, kind=umbel.UsageError):
        new_task()


def test_masks_are_no_examples_but_a_class_may_be_called_mask(caplog):
    write_images("a/1.png", "a/1_mask.png", "a/1_mask_1.png", "b/images/2.png", "b/masks/2.png", "mask/1.png")
    assert new_task(test_share=0).load("train").labels.tolist() == [0, 1, 2]
    assert logged(caplog, "mask-left-out")[0].startswith("3 ")
    assert len(ImageTask(dataset="folder", path="data", test_share=0).resolved().load("train")) == 6  # a stored run


@pytest.mark.parametrize(("place", "code"), [("train/well", "image-in-two-classes"), ("test/ill", "repeated-image")])
def test_a_copy_stops_a_new_run_until_it_is_accepted_and_never_stops_a_stored_one(place, code):
    write_study("{split}/{class}/{name}.png")
    stored = umbel.simulate(EXPERIMENT)
    shutil.copy("data/train/ill/ill1x0.png", f"data/{place}/other name.png")
    with raises(code, "ill1x0.png", "other name.png"):
        umbel.simulate(EXPERIMENT)
    assert umbel.evaluate(stored)
    accepted = umbel.simulate(EXPERIMENT, overrides={"task.accept": [code]})
    card = (umbel.export(accepted) / "model_card.md").read_text()
    assert code in card.partition("## Accepted findings")[2].replace("\\", "")


def test_copies_within_a_class_are_drawn_into_one_split():
    write_study("{class}/{name}.png")
    for path in list(Path("data").rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    train, test = ({each[0].numpy().tobytes() for each in new_task().load(split).examples} for split in SPLITS)
    assert (len(train | test), train & test) == (96, set())


def test_names_that_are_no_utf8_give_a_run():
    odd = os.fsdecode(b"s\xfcd")
    write_images(*(f"{site}/{split}/{label}/{odd}.png" for site in "ab" for split in SPLITS for label in ("a", odd)))
    run = umbel.simulate(EXPERIMENT)
    assert "s\\\\xfcd" in (run.folder / "config.toml").read_text()
    Path("data/b").rename(f"data/{odd}")
    assert set(new_task().load("train").sites) == {"a", "s\\xfcd"}


def test_a_real_site_may_have_one_class_and_tells_no_name_of_a_finding():
    files = [hospitals.write_hospital(name, {}) for name in ("north", "south")]
    shutil.rmtree("north/data/train/light")
    plain = {"privacy": {"unit": "none"}}
    assert hospitals.submit(files, plain).metrics()[-1]["clients"] == 2
    first = min(Path("south/data/train/dark").rglob("*.png"))
    shutil.copytree(first.parent, "south/data/train/light/Mrs Secret")
    with pytest.raises(umbel.UmbelError, match="its data or its model") as error:
        hospitals.submit(files, plain | {"strategy.join_timeout": 0.1})
    assert not re.search("Secret|png", str(error.value))


def test_a_real_site_stops_for_pixels_that_the_run_would_cut_to_8_bits():
    file = hospitals.write_hospital("north", {})
    deep = Image.fromarray(np.arange(16, dtype=np.uint16).reshape(4, 4) * 250)
    deep.save(min(Path("north/data").rglob("*.png")))
    plain = {"privacy": {"unit": "none"}, "strategy.join_timeout": 0.1}
    with pytest.raises(umbel.UmbelError, match="its data or its model"):
        hospitals.submit([file], plain)
    assert hospitals.submit([file], plain | {"task.window": [0, 4095]}).metrics()
