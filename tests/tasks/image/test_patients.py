"""No patient is in both splits where DICOM headers or the files' names tell who they are."""

import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import umbel
from tests.support.dicom import write_dicom
from tests.support.errors import raises
from tests.support.images import new_task, write_images
from umbel.common.config.schema import Config
from umbel.common.config.settings import parse
from umbel.tasks.context import build_task
from umbel.tasks.image import ImageTask
from umbel.tasks.splits.folds import make_deal

TABLE = {"labels_path": "data/labels.csv", "label_columns": ["dx"]}


def files_of(pattern):
    """Yield the path, class and patient of two images for each of 16 patients."""
    for patient, image in itertools.product(range(100, 116), range(2)):
        label, split, side = "ab"[patient % 2], ("train", "test")[image], ("left", "right")[image]
        yield pattern.format(**locals(), number=2 * patient + image), label, patient


def write_scans(pattern, patient_id="MRN{patient}", study="1.{number}"):
    for number, (name, _, patient) in enumerate(files_of(pattern)):
        fields = {"PatientID": patient_id, "StudyInstanceUID": study}
        fields = {key: value.format(patient=patient, number=number) for key, value in fields.items()}
        write_dicom(Path("data", name), np.full((4, 4), number, np.uint16), **fields)


def write_table(pattern):
    pd.DataFrame([row[:2] for row in files_of(pattern)], columns=["file", "dx"]).to_csv("data/labels.csv", index=False)


def assert_whole_patients(task, pattern):
    truth = {Path(name).name: patient for name, _, patient in files_of(pattern)}
    splits = [task.load(split) for split in ("train", "test")]
    trained, tested = ([truth[Path(name).name] for name in data.ids] for data in splits)
    providers = splits[0].providers + splits[1].providers
    assert set(trained).isdisjoint(tested)
    assert (len(providers), len(set(providers)), len(set(zip(providers, trained + tested, strict=True)))) == (
        32,
        16,
        16,
    )
    assert "MRN" not in str([providers, splits[0].ids])


@pytest.mark.parametrize(
    ("pattern", "fields"),
    [
        ("{label}/IM{number}.dcm", {}),
        ("{label}/series {number}/IM{number}", {}),
        ("{label}/IM-0{patient}-000{image}.dcm", {"patient_id": "ANONYMOUS", "study": "1.{patient}"}),
        ("{label}/{patient}/{number}.dcm", {"patient_id": "MRN{number}"}),
        ("scans/{number}.dcm", {}),
    ],
)
def test_a_dicom_patients_slices_stay_together(pattern, fields):
    write_scans(pattern, **fields)
    keys = {}
    if "{label}" not in pattern:
        write_table(pattern)
        keys = TABLE
    assert_whole_patients(new_task(test_share=0.5, **keys), pattern)


def test_a_dicom_patient_in_both_splits_is_refused_unnamed_unless_a_key_names_the_patients():
    write_scans("{split}/{label}/{number}.dcm")
    with raises("patient-in-both-splits", "200.dcm", "201.dcm") as error:
        new_task().load("train")
    assert "MRN" not in str(error.value)
    assert len(new_task(layout="{split}/{class}/{patient}.dcm").load("train")) == 16
    assert ImageTask(dataset="folder", path="data").resolved().load("train").providers is None  # a stored run


def test_a_header_that_all_files_share_names_no_patient():
    write_scans("{split}/{label}/{number}.dcm", "ANONYMOUS", "1.2")
    assert new_task().load("train").providers is None


@pytest.mark.parametrize(
    "pattern",
    ["{label}/{label}-{patient}-{image}.png", "x/{label}/case{patient}-{side}.png", "train/{patient}_{side}.png"],
)
def test_names_that_start_with_a_patient_stop_and_the_proposed_layout_mends_it(pattern):
    write_images(*(name for name, _, _ in files_of(pattern)))
    keys = {"test_share": 0.5}
    if "{label}" not in pattern:
        write_table(pattern)
        keys |= TABLE
    with raises("patients-unused") as error:
        new_task(**keys)
    assert_whole_patients(new_task(layout=re.search('as in "(.*?)"', str(error.value))[1], **keys), pattern)


def test_names_show_a_patient_in_both_splits():
    write_images(*(name for name, _, _ in files_of("{split}/{label}/{label}-{patient}-{image}.png")))
    with raises("patients-unused", "{split}/{class}/*-{patient}-*"):
        new_task()


@pytest.mark.parametrize(
    "name", ["IMG_20200{patient}_{number}", "ISIC_{number}", "site1_{number}", "00{image}_{patient}", "x ({number})"]
)
def test_other_numbers_in_names_are_no_patients(name):
    write_images(*(path for path, _, _ in files_of(f"{{label}}/{name}.png")))
    assert new_task().test_share == 0.2


def test_a_challenge_whose_test_images_have_no_labels_gets_a_test_share():
    write_images(*(name for name, _, _ in files_of("train/{label}/{number}.png")))
    assert new_task().test_share is None
    write_images("test/1.png")
    assert new_task().test_share == 0.2
    boxes = [(Path(name).stem, label, box) for name, label, _ in files_of("{number}.png") for box in "xy"]
    pd.DataFrame(boxes, columns=["patientId", "dx", "box"]).to_csv("data/labels.csv", index=False)
    assert new_task(**TABLE).test_share == 0.2


def test_sites_without_splits_get_a_test_share_under_the_natural_partition():
    write_images(*(name for name, _, _ in files_of("{side}/{label}/{number}.png")))
    task = {"name": "image", "dataset": "folder", "path": "data", "layout": "{site}/{class}", "hidden": [4]}
    experiment = {"rounds": 1, "task": task, "clients": {"partition": "natural"}, "simulation": {"engine": "local"}}
    assert umbel.simulate(experiment).metrics[-1]["clients"] == 2


def test_a_coordinator_cannot_turn_a_real_sites_headers_off(tmp_path):
    write_scans("{label}/{number}.dcm")
    make_deal(deal := tmp_path / "deal.json")
    keys = {"name": "image", "dataset": "folder", "path": "data", "classes": ["a", "b"], "size": [4, 4], "channels": 1}
    task = build_task(parse(Config, {"task": keys | {"test_share": 0}, "clients": {"folds_path": str(deal)}}))
    assert (task.accept, len(set(task.load("train").providers))) == (None, 16)
