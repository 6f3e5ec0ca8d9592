"""Quirks of hospitals' exports that concern a whole study: each stops it, and its remedy gives the right rows."""

import tomllib

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import umbel
from tests.support.errors import raises
from tests.support.findings import cohort
from tests.tasks.test_findings import stops, study
from umbel.experiment import load_experiment
from umbel.tasks.context import build_task

TABLE = cohort()
DAYS = np.random.default_rng(1).integers(1, 900, len(TABLE))
ALL_ROWS = {"task.test_share": 0}


def survival(event):
    return {"task.kind": "survival", "task.target": None, "task.time": "days", "task.event": event} | ALL_ROWS


def labels(config):
    return build_task(load_experiment(config).config).load("train").labels.tolist()


def test_a_flag_for_censoring_is_not_taken_for_the_event():
    table = TABLE.assign(days=DAYS, CNSR=1 - TABLE.died).drop(columns="died")
    assert stops(study(table, survival("CNSR"))) == {"event-or-censoring:CNSR"}
    assert labels(study(table, survival("CNSR") | {"task.event_value": "0"})) == TABLE.died.tolist()


def test_an_event_that_is_one_or_blank_does_not_lose_the_censored_rows():
    table = TABLE.assign(days=DAYS, died=TABLE.died.replace(0, np.nan))
    assert stops(study(table, survival("died"))) == {"blank-for-no:died"}
    offer = {"age": {}, "days": {}, "died": {"values": {"": "0"}}}
    assert labels(study(table, survival("died") | {"task.offer": offer})) == TABLE.died.tolist()


def test_a_negative_time_is_named_by_its_row():
    with raises("bad-durations", "row 9"):
        labels(study(TABLE.assign(days=np.where(TABLE.index == 7, -44120, DAYS)), survival("died")))


@pytest.mark.parametrize(
    ("no", "yes"), [("Unchecked", "Checked"), ("Nein", "Ja"), ("No event", "Event"), ("control", "case"), ("no", "yes")]
)
def test_a_no_is_never_the_event(no, yes):
    config = study(TABLE.assign(died=TABLE.died.map({0: no, 1: yes})), ALL_ROWS)
    assert labels(config) == TABLE.died.tolist()


def test_the_draft_keeps_the_event_last_and_declared_classes_keep_their_order():
    table = TABLE.assign(died=TABLE.died.map({0: "Nein", 1: "Ja"}))
    assert tomllib.loads(umbel.stats(study(table))["draft"])["categories"]["died"] == ["Nein", "Ja"]
    assert labels(study(table, ALL_ROWS | {"task.classes": ["Ja", "Nein"]})) == (1 - TABLE.died).tolist()


@pytest.mark.parametrize("code", ["9", "-99", "Unknown"])
def test_an_unknown_outcome_is_no_class(code):
    is_unknown = TABLE.index % 20 == 0
    table = TABLE.assign(died=TABLE.died.astype(str).mask(is_unknown, code))
    assert stops(study(table)) == {"likely-missing-code:died"}
    assert labels(study(table, ALL_ROWS | {"task.missing": {"died": [code]}})) == TABLE.died[~is_unknown].tolist()
    assert stops(study(table, {"task.classes": ["0", "1", code]})) == set()


@pytest.mark.parametrize("classes", [range(10), [-1, 0, 1], ["accepted", "declined", "deferred"], [*"abc", "unknown"]])
def test_honest_classes_pass(classes):
    assert stops(study(TABLE.assign(died=np.random.default_rng(2).choice(list(classes), len(TABLE))))) == set()


def test_inputs_on_the_baseline_row_alone_stop_a_run():
    table = TABLE.assign(record=TABLE.index)
    later = table.assign(age=np.nan, creatinine=table.creatinine[::-1].to_numpy())
    patient = {"task.provider_column": "record"}
    for baseline in (table.assign(died=np.nan), table):
        assert stops(study(pd.concat([baseline, later]), patient)) == {"input-on-other-row:age"}
    assert stops(study(pd.concat([table, later.assign(died=np.nan)]), patient)) == set()


def test_a_column_of_the_patients_without_an_outcome_passes():
    is_lost = TABLE.index % 10 == 0
    assert stops(study(TABLE.assign(died=TABLE.died.mask(is_lost), why=np.where(is_lost, "moved", None)))) == set()


@pytest.mark.parametrize("unread", [{"task.ignore": ["Patient ID"]}, {"task.features": ["age", "creatinine"]}])
def test_visits_are_not_taken_for_patients(unread):
    visits = TABLE.assign(**{"Patient ID": TABLE.index // 12})
    assert stops(study(visits, unread)) == {"repeated-patients:Patient ID"}
    assert stops(study(visits, unread | {"task.provider_column": "Patient ID"})) == set()
    assert stops(study(TABLE.assign(**{"Patient ID": TABLE.index // 3}), unread)) == set()  # each site counts from 0


def test_a_site_in_two_spellings_stops_a_run():
    table = TABLE.assign(site=TABLE.site.mask(TABLE.index % 10 == 0, TABLE.site.str.upper()))
    assert stops(study(table)) == {"other-spelling:site"}


def test_an_offer_without_the_outcome_is_refused_as_that():
    with raises("missing-key", "task.offer"):
        load_experiment(study(TABLE, {"task.offer": {"age": {}}}))


def test_a_value_label_does_not_hide_an_unknown_outcome(tmp_path):
    codes = np.where(TABLE.index % 20 == 0, 9.0, DAYS % 3 + 1)
    names = {1: "Good", 2: "Moderate", 3: "Poor", 9: "Lost to follow-up"}
    pyreadstat.write_sav(TABLE.assign(died=codes), tmp_path / "study.sav", variable_value_labels={"died": names})
    keys = ALL_ROWS | {"task.path": str(tmp_path / "study.sav")}
    assert stops(study(TABLE, keys)) == {"likely-missing-code:died"}
    assert stops(study(TABLE, keys | {"task.classes": list(names.values())})) == set()
    for code in (9, names[9]):
        assert labels(study(TABLE, keys | {"task.missing": {"died": [code]}})) == (codes[codes < 9] - 1).tolist()


def test_naming_the_patient_does_not_settle_copied_rows():
    table = TABLE.assign(mrn=TABLE.index)
    patient = {"task.provider_column": "mrn"}
    assert stops(study(pd.concat([table, table[:50]]), patient)) == {"doubled-rows"}
    readmitted = table[:50].assign(died=table.died[50:100].to_numpy())
    assert stops(study(pd.concat([table, readmitted]), patient)) == set()
    rare = table.assign(died=(table.index % 30 == 0).astype(int))  # so that true visits may well all be equal
    assert stops(study(pd.concat([rare, rare[:50]]), patient)) == set()


@pytest.mark.parametrize("inputs", [{}, {"task.features": ["age"]}])
def test_two_endpoints_are_not_fitted_as_one(inputs):
    table = TABLE.assign(USUBJID=TABLE.index, days=DAYS, PARAMCD="OS")
    earlier = table.assign(days=DAYS // 2)
    keys = survival("died") | {"task.provider_column": "USUBJID"} | inputs
    assert stops(study(pd.concat([table, earlier.assign(PARAMCD="PFS")]), keys)) == {"several-endpoints:PARAMCD"}
    assert stops(study(pd.concat([table, earlier]), keys)) == set()  # recurrent events


def test_an_age_that_is_cut_at_the_top_is_not_called_unknown():
    table = TABLE.assign(age=TABLE.age.astype(int).astype(str).mask(TABLE.age >= 80, "80+"))
    with raises("not-a-number", '"80+" = "80"'):
        labels(study(table))


def test_the_notes_in_a_folder_are_no_site(tmp_path):
    folder = tmp_path / "sites"
    folder.mkdir()
    for site, rows in TABLE.groupby("site"):
        rows.to_csv(folder / f"{site}.csv", index=False)
    (folder / "README.txt").write_text("The data cut of 1 March.\n")
    (folder / "Data dictionary.csv").write_text("name,meaning\nage,in years\n")
    assert len(labels(study(TABLE, ALL_ROWS | {"task.path": str(folder)}))) == len(TABLE)


@pytest.mark.parametrize(
    ("no", "yes"), [("Discharged", "Died"), ("Living", "Deceased"), ("Home", "Death"), ("Survivor", "Non-survivor")]
)
def test_death_is_the_event_whatever_the_other_class_is_called(no, yes):
    assert labels(study(TABLE.assign(died=TABLE.died.map({0: no, 1: yes})), ALL_ROWS)) == TABLE.died.tolist()


@pytest.mark.parametrize(
    ("name", "factor", "is_stopped"), [("op_minutes", 2.2, False), ("op_minutes", 60, True), ("hb_24_hours", 2.2, True)]
)
def test_longer_operations_are_no_other_unit_of_time(name, factor, is_stopped):
    values = np.random.default_rng(3).lognormal(4.4, 0.2, len(TABLE)) * np.where(TABLE.site == "a", factor, 1)
    assert bool(stops(study(TABLE.assign(**{name: values.round()})))) == is_stopped


def test_a_measurement_taken_for_classes_is_told_its_kind():
    config = study(TABLE.assign(died=DAYS + 0.5))
    with raises("identifier", 'kind = "regression"'):
        load_experiment(config)
    assert "ignore" not in tomllib.loads(umbel.stats(config)["draft"])


def test_no_time_at_risk_is_named_by_its_row_with_the_line_that_leaves_it_out():
    table = TABLE.assign(days=np.where(TABLE.index == 7, 0, DAYS))
    keys = ALL_ROWS | {"task.kind": "count", "task.exposure": "days"}
    with raises("bad-exposure", "row 9", "missing.days = [0.0]"):
        labels(study(table, keys))
    assert labels(study(table, keys | {"task.missing": {"days": [0.0]}})) == TABLE.died.drop(7).tolist()


@pytest.mark.parametrize(("name", "codes"), [("status", ["Alive", "Dead"]), ("CNSR", [1, 0])])
def test_stats_draws_no_curve_until_the_event_is_known(name, codes):
    table = TABLE.assign(days=DAYS, **{name: np.array(codes)[TABLE.died]}).drop(columns="died")
    found = umbel.stats(study(table, survival(name)))
    assert [each["column"] for each in found["findings"]] == [name]
    assert "cohort" not in found
