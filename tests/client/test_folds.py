"""Patients stay together, and nobody's presence moves anybody else between training and testing."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import umbel
from tests.support import tables
from tests.support.errors import logged, raises
from tests.support.hospitals import IMAGES, Server, edit, write_hospital, write_patients
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, patients, provision, study
from tests.support.sites import Line
from umbel.client.policy.data_terms import with_own_folds
from umbel.client.settings import read_site_file
from umbel.common.failures import Failure
from umbel.common.wire.frames import Reply, Status
from umbel.deployment.check import check_site
from umbel.experiment import make_plan, read_experiment
from umbel.tasks.context import build_task

EXAMPLE_DP = {"unit": "example", "clip": 1.0, "noise_multiplier": 1.0, "sample_rate": 1.0}
BY_PATIENT = {"task.provider_column": "patient", "task.one_row_per_patient": None}


def training_rows(file, changes=None):
    """The file's line numbers of the rows that a real site would train this study on."""
    settings = read_site_file(file)
    plan = with_own_folds(make_plan(read_experiment(study(changes), None).config, "0" * 16), settings)
    return set(build_task(plan, settings.task).rows().examples.index)


def simulated_training_rows(frame, changes=None):
    config = read_experiment(tables.experiment(tables.write_table("table.csv", frame), changes), None).config
    return set(build_task(config).rows().examples.index)


def coin_tosses(seed):
    """Each patient has six visits with the same inputs and an outcome that those say nothing of."""
    generator = np.random.default_rng([seed, 1])  # not the stream that draws the ages
    people = patients(100, seed).assign(disease=generator.integers(2, size=100), patient=[f"p{n}" for n in range(100)])
    return people.loc[people.index.repeat(6)].reset_index(drop=True)


def test_an_experiments_patient_column_is_never_dropped_and_keeps_patients_whole(caplog):
    sites = provision({name: coin_tosses(seed) for seed, name in enumerate(NAMES)})
    with raises("no-statistics", "task.provider_column"):
        sites.submit(study({"task.provider_column": "patient"}))
    sites.edit({"task.one_row_per_patient": None})
    with raises("no-statistics", "task.one_row_per_patient"):
        sites.submit(study())
    sites.edit(BY_PATIENT)
    visits = pd.Series([(line - 2) // 6 for line in training_rows(sites.files[0])]).value_counts()
    assert (set(visits), 50 < len(visits) < 90) == ({6}, True)
    run = sites.submit(study({"task.provider_column": "patient"}))
    sites.edit({"task.provider_column": "chol"})
    with raises("sites-missing", "task.provider_column"):
        sites.work(run, "assess")
    assert logged(caplog, "patients-regrouped")


def test_a_real_sites_folds_outlast_new_rows_and_any_choice_of_columns():
    frame = patients(300)
    (file,) = provision({"north": frame}).files
    before = training_rows(file)
    for changes in ({"task.features": ["age"]}, {"task.categorical": ["age"]}, {"task.site_column": "sex"}):
        assert training_rows(file, changes) == before
    edit(file, {"task.offer.chol": None})
    pd.concat([frame, patients(9, 1)]).assign(exported="today").to_csv(file.with_name("patients.csv"), index=False)
    assert {line for line in training_rows(file) if line < 302} == before


def test_a_study_chooses_only_whole_folds_of_a_secret_deal():
    sites = provision(dict.fromkeys(NAMES, patients(300)))
    everyone = training_rows(sites.files[0], {"task.test_share": 0})
    folds = [everyone - training_rows(sites.files[0], {"task.test_share": 0.1, "seed": seed}) for seed in range(20)]
    assert (folds[:10] == folds[10:], sum(map(len, folds[:10])), set().union(*folds)) == (True, 300, everyone)
    assert training_rows(sites.files[0]) == everyone - folds[0] - folds[1] - folds[2] != training_rows(sites.files[1])
    refused = {"task.test_share": 1 / 300, "clients.holdout": 0.25, "clients.split": "by-seed"}
    for key, value in refused.items():
        with raises("no-statistics", key):
            sites.stats(study({key: value}))
    with raises("no-statistics", "task.test_share", "clients.holdout"):
        sites.stats(study({"clients.holdout": 0.7}))


def test_a_sites_own_copy_of_the_model_is_scored_on_the_same_test_patients():
    sites = provision(changes=CHOSEN | IN_THE_CLEAR)
    run = sites.submit(study())
    (model,) = Path("federation/sites/north").glob("state/models/*")
    then = run.site_results()["sites"]["north"]["metrics"]["loss"]["value"]
    assert umbel.evaluate(model)["test_loss"] == pytest.approx(then, rel=1e-4)
    patients(3).drop(columns="disease").to_csv("new.csv", index=False)
    umbel.predict(model, "new.csv", out="predicted")
    assert len(pd.read_csv("predicted/predictions.csv")) == 3


@pytest.mark.parametrize("public", [False, True])
def test_in_a_simulation_equal_rows_fall_independently_and_a_new_row_moves_no_other(public):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"hospital": "a", "smoker": generator.choice(["no", "yes"], 4000), "ill": generator.integers(2, size=4000)}
    )
    changes = {"task.public": True, "task.categories": {"smoker": ["no", "yes"]}} if public else {}
    trained = simulated_training_rows(frame, changes)
    shares = frame.assign(trained=(frame.index + 2).isin(trained)).groupby(["smoker", "ill"]).trained.mean()
    assert shares.tolist() == pytest.approx([0.8] * 4, abs=0.04)  # three standard deviations
    assert simulated_training_rows(pd.concat([frame, frame[:1]]), changes) - {4002} == trained
    assert simulated_training_rows(frame, changes | {"seed": 1}) != trained


def site_split(file, changes):
    server = Server(file, changes)
    server.join()
    session = server.site._runtime._host._current[1]
    data, share = session.client_data.data, session.client_data.share("north")
    return [{data.ids[index] for index in part} for part in (share.train, share.validation, share.test)]


def test_subfolders_are_patients_by_default_and_stay_on_one_side_of_the_holdout():
    file = write_hospital("north", {}, {f"p{number}": 4 for number in range(60)}, task={"path": "data"})
    parts = site_split(file, {"privacy.unit": "none", "clients.holdout": 0.4})
    owners = [{name.split("/")[1] for name in part} for part in parts]
    assert (sum(map(len, owners)), len(set().union(*owners)), all(owners)) == (60, 60, True)


def test_a_patient_in_both_splits_is_refused():
    write_patients("data", {"a": 4, "b": 4, "c": 4})
    write_patients("other", {"b": 4})
    Path("other/train").rename("data/test")
    experiment = {"rounds": 1, "task": {"name": "image", "dataset": "folder", "path": "data"}, "clients": {"count": 2}}
    experiment["task"] |= {"classes": IMAGES["classes"], "accept": ["repeated-image"]}
    with raises("patient-in-both-splits", kind=umbel.UsageError):
        umbel.simulate(experiment)
    assert umbel.simulate(experiment, overrides={"task.subfolders": "plain"}).metrics


def test_at_example_level_one_example_less_moves_no_other_into_or_out_of_the_holdout():
    file = write_hospital("north", {}, {"all": 60}, task={"path": "data", **IMAGES})
    private = {"privacy": EXAMPLE_DP}
    before = site_split(file, private | {"clients.holdout": 0.4})
    first = min(Path("north/data").rglob("*.png"))
    first.unlink()
    after = site_split(file, private | {"clients.holdout": 0.4})
    assert [len(then ^ now) for then, now in zip(before, after, strict=True)] in ([1, 0, 0], [0, 1, 0], [0, 0, 1])


def test_the_same_study_scores_alike_in_a_simulation_and_at_real_sites():
    frames = {name: patients(1500, seed) for seed, name in enumerate(NAMES)}
    changes = {"rounds": 3, "train.batch_size": 64}
    real = provision(frames, CHOSEN | IN_THE_CLEAR).submit(study(changes)).site_results()["summary"]
    pooled = tables.write_table("pooled.csv", pd.concat(frame.assign(hospital=name) for name, frame in frames.items()))
    simulated = umbel.simulate(study(changes | {"task.path": pooled, "simulation.engine": "local"})).metrics[-1]
    # Each has 1,350 test patients, so a difference has a standard error of about 0.015.
    assert real["auroc"]["overall"] == pytest.approx(simulated["site_test_auroc"], abs=0.06)
    assert real["accuracy"]["weighted_mean"] == pytest.approx(simulated["site_test_accuracy"], abs=0.07)


def test_a_mistake_in_an_offer_can_be_mended_and_a_new_deal_ends_the_runs_that_began():
    sites = provision(changes=CHOSEN | {"task.offer.chol": {"column": "cholesterin"}})
    with raises("no-statistics", Failure.DATA.value):
        sites.stats(study())
    sites.edit({"task.offer.chol": {}})
    run = sites.submit(study())
    file = sites.files[0]
    edit(file, {"task.offer.chol": None})
    patients().drop(columns="chol").to_csv(file.with_name("patients.csv"), index=False)
    with raises("fold-column-lost", "'chol'", "folds/task.json"):
        list(check_site(file))
    (file.parent / "state/folds/task.json").unlink()
    sites.work(run, "assess")
    assert "the deal into folds has changed" in run.site_results()["sites"]["east"]["note"]


def test_an_offer_gives_a_study_its_own_names_spellings_and_units():
    frame = patients()
    german = pd.DataFrame(
        {"Alter": frame.age, "Chol": frame.chol / 40, "Geschlecht": frame.sex.str[0], "disease": frame.disease}
    )
    offer = {"age": {"column": "Alter"}, "chol": {"scale": 40}, "disease": {}}
    offer["sex"] = {"column": "Geschlecht", "values": {"f": "female", "m": "male"}}
    sites = provision({"east": frame, "north": german}, CHOSEN)
    edit(sites.files[1], {"task.offer": offer})
    found = sites.stats(study({"clients.count": 2})).sites
    plain, mapped = ({each.name: (round(each.mean, 6), each.categories) for each in found[name]} for name in found)
    assert plain == mapped


def test_an_image_in_no_patients_folder_rules_out_provider_level_privacy():
    file = write_hospital("north", task={"path": "data", **IMAGES})
    assert Server(file).join().status is Status.OK
    first = min(Path("north/data").rglob("*.png"))
    first.rename(first.parent.with_name("loose.png"))
    assert Server(file).join() == Reply.failed(Failure.OTHER)


def test_in_a_simulation_the_holdout_of_example_level_privacy_is_a_secret():
    def held_out(state, seeded):
        line = Line({"privacy": EXAMPLE_DP | {"seeded": seeded}, "train.steps": 1, "clients.holdout": 0.5}, state=state)
        return line.session(pooled=True).client_data.share("site-0").test.tolist()

    assert held_out("a", False) == held_out("a", False) != held_out("b", False)
    assert held_out("c", True) == held_out("d", True)
