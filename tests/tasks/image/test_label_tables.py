"""Labels from a table: the right label for each file or a stop, and several labels in a simulation and at sites."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import umbel
from tests.support.errors import logged, raises
from tests.support.hospitals import edit
from tests.support.images import new_task, write_images
from tests.support.libraries import usable_datasets
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, provision, study
from tests.support.scored_sites import Scored, stored

FILES = [f"{number:03}.png" for number in range(12)]
ILL = [0, 1, 1] * 4
LABELS = ["effusion", "mass", "rare finding"]
TRAIN = {"optimizer": "adamw", "lr": 0.02, "batch_size": 32, "steps": 20}


def task_for(columns, label_columns=("ill",), **keys):
    pd.DataFrame(columns).sample(frac=1, random_state=0).to_csv("data/labels.csv", index=False)
    return new_task(**{"labels_path": "data/labels.csv", "label_columns": label_columns, "test_share": 0, **keys})


@pytest.fixture
def images():
    write_images(*FILES, root="data/images")


@pytest.mark.parametrize(
    "form", ["{}.png", "{}", "images/{}.png", "./images/{}.PNG", "data/images/{}.png", "D:\\x\\images\\{}.png"]
)
def test_a_cell_may_name_its_file_in_any_usual_way(images, form):
    data = task_for({"number": range(12), "file": [form.format(name[:3]) for name in FILES], "ill": ILL}).load("train")
    assert (data.ids, data.labels.tolist()) == ([f"images/{name}" for name in FILES], ILL)


@pytest.mark.parametrize("folders", [["images"], ["part 1", "part 2"], [f"case{number}" for number in range(12)]])
def test_folders_beside_a_table_of_labels_are_no_classes(folders):
    write_images(*(f"{folders[number % len(folders)]}/{name}" for number, name in enumerate(FILES)))
    pd.DataFrame({"path": FILES, "effusion": ILL}).to_csv("data/labels.csv", index=False)
    with raises("labels-unused", "task.labels_path", "effusion"):
        new_task()


def test_a_table_that_agrees_with_the_class_folders_stops_nothing():
    write_images(*(f"{ill}/{name}" for ill, name in zip(ILL, FILES, strict=True)))
    pd.DataFrame({"path": FILES, "label": ILL}).to_csv("data/metadata.csv", index=False)
    assert new_task().classes == ("0", "1")


def test_the_patient_the_site_and_the_split_come_from_their_columns_and_are_not_overlooked(images):
    columns = {"file": FILES, "ill": ILL, "Patient ID": np.arange(12) // 2, "ward": ["n"] * 6 + ["s"] * 6}
    columns["fold"] = ["train"] * 4 + ["Test"] * 4 + ["train"] * 4
    with raises("patients-unused", 'provider_column = "Patient ID"', 'split_column = "fold"'):
        task_for(columns)
    keys = {"provider_column": "patient id", "site_column": "ward", "split_column": "fold", "test_share": None}
    test = task_for(columns, **keys).load("test")
    assert (test.providers, test.sites, test.labels.tolist()) == (list("2233"), list("nnss"), ILL[4:8])
    with raises("patient-in-both-splits"):
        task_for(columns | {"Patient ID": [1] * 12}, **keys).load("test")
    with raises("missing-cell", "row"):
        task_for(columns | {"Patient ID": [None, *range(11)]}, **keys)


def test_patients_and_splits_may_be_in_the_paths():
    paths = [f"{'valid' if n > 7 else 'train'}/patient{n // 2}/study{n}/view.png" for n in range(12)]
    write_images(*paths)
    with raises("patients-unused", '"*/{patient}"'):
        task_for({"Path": paths, "ill": ILL})
    test = task_for({"Path": paths, "ill": ILL}, layout="*/{patient}", test_share=None).load("test")
    assert (test.providers, test.labels.tolist()) == (["patient4"] * 2 + ["patient5"] * 2, ILL[8:])
    by_patient = task_for({"who": [f"patient{n}" for n in range(4)], "ill": [0, 1, 1, 0]}).load("train")
    assert (by_patient.labels.tolist(), len(set(by_patient.providers))) == ([0, 0, 1, 1, 1, 1, 0, 0], 4)
    with raises("ambiguous-image"):
        task_for({"Path": ["view.png", *paths[1:]], "ill": ILL})


@pytest.mark.parametrize(
    ("code", "columns", "keys"),
    [
        ("missing-image", {"file": ["gone.png", *FILES[1:]]}, {}),
        ("image-in-two-classes", {"file": [FILES[1], *FILES[1:]]}, {}),
        ("missing-key", {"other": FILES[::-1]}, {}),
        ("one-class", {"ill": [1] * 12}, {}),
        ("combined-classes", {"ill": ["Mass", "Effusion|Mass"] * 6}, {}),
        ("combined-classes", {"ill": ["['a']", "['a', 'b']"] * 6}, {}),
        ("classes-are-numbers", {"ill": np.arange(12) + 0.5}, {}),
        ("empty-labels", {"ill": ["", "Effusion|Mass"] * 6}, {"label_separator": "|"}),
        ("label-not-binary", {"mass": [0, 1, -1] * 4}, {"label_columns": ["ill", "mass"]}),
        ("no-negatives", {"mass": [None, 1] * 6}, {"label_columns": ["ill", "mass"]}),
    ],
)
def test_a_table_that_could_give_a_wrong_result_stops_the_run(images, code, columns, keys):
    with raises(code, kind=umbel.UsageError):
        task_for({"file": FILES, "ill": ILL} | columns, **keys)


def test_several_labels_come_from_columns_or_from_lists(images, caplog):
    columns = {"file": FILES[:4], "a": [1.0, 0.0, -1.0, None], "b": ["yes", "No", "yes", "n/a"]}
    data = task_for(columns, ["a", "b"], missing_labels=["-1"]).load("train")
    assert (data.labels.tolist(), logged(caplog, "unlabelled")[0][:2]) == ([[1, 1], [0, 0], [-1, 1]], "9 ")
    task = task_for({"file": FILES[:3], "ill": ["b|a", "", "b"]}, label_separator="|", accept=["empty-labels"])
    assert (task.classes, task.load("train").labels.tolist()) == (("a", "b"), [[1, 1], [0, 0], [0, 1]])


def test_an_unknown_label_gives_no_gradient(images):
    task = task_for({"file": FILES, "ill": ILL, "mass": ILL}, ["ill", "mass"])
    logits = torch.tensor([[0.5, -1.0], [2.0, 0.3]], requires_grad=True)
    task.loss(lambda _: logits, (None, torch.tensor([[1, -1], [-1, 0]]))).backward()
    torch.testing.assert_close(logits.grad, (logits.sigmoid() - torch.tensor([1, 0])).detach() * torch.eye(2) / 4)


@pytest.mark.parametrize("form", ["marks", "names", "numbers"])
def test_a_column_of_lists_in_a_hugging_face_set_gives_several_labels(form):
    datasets = usable_datasets()
    marks = [[number % 2, number // 2 % 2] for number in range(8)]
    numbers = [np.flatnonzero(each).tolist() for each in marks]
    cells = {"marks": marks, "numbers": numbers, "names": [["ab"[n] for n in each] for each in numbers]}[form]
    rows = datasets.Dataset.from_dict({"image": [Image.new("L", (4, 4), n) for n in range(8)], "label": cells})
    if form == "numbers":
        rows = rows.cast_column("label", datasets.List(datasets.ClassLabel(names=["a", "b"])))
    datasets.DatasetDict(train=rows).save_to_disk("data")
    task = new_task(dataset="huggingface", columns={} if form == "numbers" else {"label": "label"})
    assert (task.headline, task.load("train").labels.tolist()) == ("auroc", marks)


def write_xrays(folder, seed, patients):
    """Write two images for each patient, in which each label brightens a row. A tenth of the labels is unknown."""
    generator = np.random.default_rng(seed)
    labels = (generator.random((patients, 3)) < [0.3 + 0.1 * seed, 0.5, (0.03, 0.3, 0.3)[seed]]).repeat(2, 0)
    Path(folder, "images").mkdir(parents=True)
    for number, own in enumerate(labels):
        pixels = generator.normal(100 + 10 * seed, 30, (4, 4)) + 25 * np.append(own, 0)[:, None]
        Image.fromarray(pixels.clip(0, 255).astype("u1")).save(Path(folder, f"images/{number}.png"))
    table = pd.DataFrame(np.where(generator.random(labels.shape) < 0.1, np.nan, labels), columns=LABELS)
    table = table.assign(file=[f"{number}.png" for number in range(len(labels))], patient=table.index // 2, hiv=1)
    table.to_csv(Path(folder, "labels.csv"), index=False)


def aurocs(outputs, labels):
    columns = zip(LABELS, outputs.T, labels.T, strict=True)
    found = {f"auroc_{name}": roc_auc_score(truth[truth >= 0], own[truth >= 0]) for name, own, truth in columns}
    return found | {"auroc": np.mean(list(found.values()))}


def test_a_simulation_learns_several_labels_and_predicts_each():
    write_xrays("data", 1, 150)
    task = {"name": "image", "labels_path": "data/labels.csv", "label_columns": LABELS, "provider_column": "patient"}
    run = umbel.simulate({"rounds": 2, "task": task | {"hidden": [16]}, "clients": {"count": 2}, "train": TRAIN})
    lines = [json.loads(line) for line in umbel.predict(run, "data/images")[0].read_text().splitlines()]
    predicted = {f"images/{Path(line['image']).name}": list(line["probabilities"].values()) for line in lines}
    test = new_task(**{key: value for key, value in task.items() if key != "name"}).load("test")
    expected = aurocs(np.array([predicted[name] for name in test.ids]), test.labels.numpy())
    assert {name: run.metrics[-1][f"test_{name}"] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert (expected["auroc"] > 0.7, run.best["figure"]) == (True, "test_auroc")
    assert "rare finding" in (umbel.export(run) / "model_card.md").read_text()
    write_xrays("other", 2, 5)
    with raises("missing-key", "task.labels_path"):
        umbel.evaluate(run, overrides={"task.path": "other"})
    assert umbel.evaluate(run, overrides={"task.path": "other", "task.labels_path": "other/labels.csv"})


@pytest.mark.parametrize("policy", [{}, IN_THE_CLEAR], ids=["masked", "clear"])
def test_three_real_sites_pool_each_labels_auroc_within_the_least_sizes(policy, monkeypatch):
    scored = Scored(monkeypatch)
    monkeypatch.setattr("umbel.tasks.splits.folds.secrets.token_hex", lambda size: "ab" * size)
    sites = provision(changes=CHOSEN | policy)
    own = {"labels_path": "data/labels.csv", "label_columns": LABELS, "provider_column": "patient"}
    for seed, file in enumerate(sites.files):
        write_xrays(file.with_name("data"), seed, 120)
        edit(file, {"task": own, "allow.tasks": ["image"]})
    task = {"name": "image", "label_columns": LABELS, "size": [4, 4], "channels": 1, "hidden": [8], "test_share": 0.6}
    experiment = study() | {"task": task, "clients": {"count": 3}, "train": TRAIN}
    line, results = stored(sites.submit(experiment).path)
    expected = aurocs(*scored.predictions())
    pooled = [name for name in (*expected, "loss") if f"site_test_{name}" in line]
    assert pooled == (["auroc_effusion", "auroc_mass"] if policy else [*expected, "loss"])
    for name in expected.keys() & pooled:
        assert line[f"site_test_{name}"] == pytest.approx(expected[name], abs=0.01 if policy else 0.002)
    told = [name for name, each in results["sites"]["east"]["metrics"].items() if each["value"] is not None]
    assert told == ["auroc_effusion", "auroc_mass"]
    with raises("sites-missing", "task.label_columns"):
        sites.submit(experiment | {"task": task | {"label_columns": ["mass", "hiv"]}})
