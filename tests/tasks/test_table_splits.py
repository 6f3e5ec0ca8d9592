import numpy as np
import pytest

from tests.support.errors import raises
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, patients, provision
from tests.support.provisioned import study as hospital_study
from tests.support.tables import experiment, study, write_table
from umbel.common.wire.frames import Status
from umbel.experiment import before_statistics, load_experiment, read_experiment
from umbel.tasks.context import build_task
from umbel.tasks.splits.folds import make_deal

OWN = {"task.split_column": "Fold", "task.ignore": None}


def visits():
    """Two rows for each patient, of which every fourth is marked for testing."""
    frame = study()
    patient = np.arange(len(frame)) % 120
    return frame.assign(patient=patient, fold=np.where(patient % 4, "train", " Test"))


def split(frame, changes):
    """Return the task, and the numbers from 0 of its training rows and of its test rows."""
    changes = {"task.provider_column": "patient", "task.ignore": ["fold"]} | changes
    task = build_task(load_experiment(experiment(write_table("study.csv", frame), changes)).config)
    train, test = (task.rows_of(part).frame.index for part in ("train", "test"))
    first = task.all_rows().examples.index.min()
    return task, set(train - first), set(test - first)


def test_a_column_gives_the_split_and_is_no_input():
    frame = visits()
    task, train, test = split(frame, OWN)
    assert (train, test) == (set(frame.index[frame.fold == "train"]), set(frame.index[frame.fold != "train"]))
    assert [each.name for each in task.preprocessing.encodings] == ["age", "marker", "smoker"]
    assert task.preprocessing.encodings[0].mean == pytest.approx(frame.age[list(train)].mean())


@pytest.mark.parametrize(
    ("mark", "code"), [("train", "patient-in-both-splits"), ("validation", "bad-split-value"), ("", "bad-split-value")]
)
def test_a_wrong_mark_stops_the_run(mark, code):
    frame = visits()
    frame.loc[0, "fold"] = mark
    with raises(code):
        split(frame, OWN)


def test_a_missing_split_column_stops_the_run():
    with raises("no-split-column"):
        split(visits().drop(columns="fold"), OWN)


@pytest.mark.parametrize("own", [{"task.test_share": 0}, {"task.test_share": 0.3}, OWN])
def test_the_folds_test_each_training_patient_once_and_never_see_the_test_rows(own):
    frame = visits()
    _, usable, _ = split(frame, own)
    folds = [split(frame, own | {"task.folds": 3, "task.fold": fold})[1:] for fold in (1, 2, 3)]
    assert sorted(row for _, test in folds for row in test) == sorted(usable)
    for train, test in folds:
        assert train | test == usable
        assert not set(frame.patient[list(train)]) & set(frame.patient[list(test)])


def test_a_real_site_gives_whole_folds_of_its_secret_ten(tmp_path):
    make_deal(deal := tmp_path / "deal.json")
    keys = {"clients.folds_path": deal, "task.test_share": 0, "task.folds": 5}
    tested = []
    for fold in range(1, 6):
        task = build_task(read_experiment(experiment("study.csv", keys | {"task.fold": fold}), None).config)
        tested.append(task.site_folds.tested(np.arange(500), task.folded_test_share()))
    assert (np.sum(tested, 0) == 1).all()


def test_only_a_real_sites_own_file_can_name_its_split_column():
    tables = {name: patients().assign(part=["train"] * 150 + ["test"] * 50) for name in NAMES}
    sites = provision(tables, CHOSEN | IN_THE_CLEAR)

    def joins(changes):
        config = before_statistics(read_experiment(hospital_study(changes), None).config)
        return sites.join("east", config).status is not Status.REFUSED

    assert joins({})
    assert not joins({"task.split_column": "part"})
    assert not joins({"task.folds": 5, "task.fold": 1})
    assert not joins({"task.folds": 3, "task.fold": 1, "task.test_share": 0})
    sites.edit({"task.split_column": "part"})
    assert not joins({})
    assert not joins({"task.split_column": "sex"})
    run = sites.submit(hospital_study({"task.split_column": "part", "train": None}))
    assert {own["n"] for own in run.site_results()["sites"].values()} == {50}
