"""Nothing that is planted in three hospitals' data reaches the coordinator or another hospital."""

import contextlib
import shutil

import umbel
from tests.support.hospitals import IMAGES
from tests.support.plants import SITE_KEYS, files_with_plants, has_plant, plant_folders, planted_table
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, provision, study

PUBLIC = {"task.public": True, "task.classes": ["0", "1"], "task.ranges": {"age": [30, 90]}}
RARE = {"task.accept": ["unseen-category"]}  # the planted diagnosis is one that no site may name
FOLDER = {"task": {"name": "image", "dataset": "folder", "hidden": [4], **IMAGES}, "clients.partition": "iid"}
REQUESTS = [
    {"task.target": "1"},  # a class in the place of its column, which is a cell of patients' rows
    {"task.target": "female"},
    {"task.target": "name"},
    {"task.target": "patient"},
    {"task.target": "diagnosis"},
    {"task.target": "diagnosis", "task.classes": ["asthma", "gout"]},
    {"task.target": "dose", "task.kind": "regression"},
    {"task.target": "dose"},
    {"task.target": "diagnosis", "task.kind": "regression"},
    {"task.target": None, "task.kind": "survival", "task.time": "age", "task.event": "diagnosis"},
    {"task.features": ["name", "patient"]},
    {"task.categorical": ["dose", "chol"]},
    {"task.site_column": "name"},
    {"task.site_column": "patient"},
    {"task.site_column": "diagnosis"},
    {"task.ignore": ["patient"]},
    {"task.provider_column": "name"},
    {"task.test_share": 1 / 120},
    {"task.test_share": 0.9, "task.incomplete": "drop"},
    PUBLIC | {"task.ranges": {"diagnosis": [0, 1], "name": [0, 1]}},
    PUBLIC | {"task.target": "diagnosis"},
    FOLDER | {"site_data": "pictures"},
    FOLDER | {"site_data": "pictures", "task.other_classes": "skip"},
    FOLDER | {"site_data": "pictures", "task.subfolders": "plain"},
    FOLDER,
]


def test_no_plant_is_in_a_message_or_in_a_file_elsewhere(tmp_path):
    """The operators approve everything, so that each request gets as far as it can."""
    tables = {name: planted_table(name, seed) for seed, name in enumerate(NAMES)}
    pictures = {"allow.tasks": ["tabular", "image"], "data.pictures": {"task": "image", "path": "pictures"}}
    sites = provision(tables, CHOSEN | SITE_KEYS | pictures)
    for file in sites.files:
        plant_folders(file.with_name("pictures"), file.parent.name)
    run = sites.submit(study({"task.provider_column": "patient"} | RARE))
    sites.work(run, "assess")
    umbel.export(run.path, out="model")
    assert len(run.site_results()["sites"]) == 3
    sites.edit(IN_THE_CLEAR)  # masks would only hide a leak from this test
    words = []
    for changes in REQUESTS:
        try:
            sites.submit(study({"rounds": 1, "train.steps": 1} | RARE | changes))
        except umbel.UmbelError as error:
            words.append(str(error))
    with contextlib.suppress(umbel.UmbelError):
        words.append(repr(sites.stats(study())))
    assert 10 < len(words) < len(REQUESTS)
    assert [message for message in [*sites.messages, *map(str.encode, words)] if has_plant(message)] == []
    assert len(files_with_plants(tmp_path)) == 3  # the search does find the hospitals' own tables
    for file in sites.files:
        file.with_name("patients.csv").unlink()
        shutil.rmtree(file.with_name("pictures"))
    assert files_with_plants(tmp_path) == []
