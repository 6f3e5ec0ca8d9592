"""Findings and declarations in a simulation: what stops a run, what settles it, and what a stored run is spared."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import umbel
from tests.support.errors import raises
from tests.support.findings import cohort
from tests.support.runs import EXAMPLE_DP
from tests.support.tables import experiment, survival_study, write_table
from tests.tasks.test_tabular import SURVIVAL, OwnTable
from umbel.common.findings import Unsettled
from umbel.data.tables import summary
from umbel.experiment import load_experiment
from umbel.tasks.context import build_task

KEYS = {"task.target": "died", "task.site_column": "site", "rounds": 1}
PUBLIC = {"task.ranges": {"age": [20, 90], "creatinine": [0, 3]}, "task.classes": ["0", "1"]}


def study(frame, changes=None):
    return experiment(write_table("study.csv", frame), KEYS | (changes or {}))


def stops(config):
    try:
        load_experiment(config)
    except Unsettled as error:
        return {each.key for each in error.findings}
    return set()


def faulty():
    table = cohort()
    admitted = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(len(table)) * 7 % 150, "D")
    return table.assign(
        age=table.age.mask(table.index % 45 == 2, 999),
        number=4_000_000 + np.arange(len(table)) ** 2,
        admitted=admitted.astype(str),
        discharge=table.died.map({0: "home", 1: "deceased"}),
        **{'the "note"': [f"seen by {row}" for row in table.index]},
    )


FAULTS = {
    "likely-missing-code:age",
    "id-as-input:number",
    "date-as-input:admitted",
    "outcome-leak:discharge",
    'identifier:the "note"',
}


def in_mmol():
    table = cohort()
    return table.assign(creatinine=table.creatinine * np.where(table.site == "c", 88.4, 1))


def test_all_findings_stop_a_run_at_once_and_the_lines_to_paste_settle_them():
    with pytest.raises(Unsettled) as caught:
        umbel.simulate(study(faulty()), out="run")
    assert ({each.key for each in caught.value.findings}, Path("run").exists()) == (FAULTS, False)
    pasted = tomllib.loads("\n".join(re.findall(r"^    ((?:ignore|missing).*)", str(caught.value), re.MULTILINE)))
    assert stops(study(faulty(), {f"task.{key}": value for key, value in pasted.items()})) == set()


def test_stats_never_stops_and_its_draft_runs(command):
    config = study(faulty())
    found = umbel.stats(config, out="page.html")
    assert {f"{each['code']}:{each['column']}" for each in found["findings"] if each["stops"]} == FAULTS
    assert "likely-missing-code" in Path("page.html").read_text()
    draft = tomllib.loads(found["draft"])
    assert (draft["missing"], draft["categories"]) == ({"age": [999]}, {"smoker": ["no", "yes"]})
    assert umbel.simulate(config | {"task": config["task"] | draft}).metrics
    status, out, _ = command("stats", "study.csv")
    assert (status, "missing.age = [999]" in out, "[date-as-input]" in out) == (0, True, True)


def test_an_accepted_finding_is_in_the_card_and_accepts_no_other():
    assert stops(study(in_mmol(), {"task.accept": ["other-unit:age"]})) == {"other-unit:creatinine"}
    run = umbel.simulate(study(in_mmol(), {"task.accept": ["other-unit"]}))
    card = (umbel.export(run) / "model_card.md").read_text()
    assert re.search(r"creatinine.*another unit", card.partition("## Accepted findings")[2])


@pytest.mark.parametrize("changes", [{"secure_aggregation.enabled": True}, EXAMPLE_DP | PUBLIC], ids=["masks", "noise"])
def test_masks_and_privacy_change_no_finding(changes):
    table = in_mmol().assign(age=faulty().age)
    assert stops(study(table, changes)) == stops(study(table)) == {"other-unit:creatinine", "likely-missing-code:age"}


def test_a_users_own_task_is_checked_and_held_to_its_declarations():
    table = in_mmol().rename(columns={"site": "hospital", "died": "ill"})
    own = {"name": OwnTable, "path": write_table("study.csv", table)}
    assert stops({"task": own}) == {"other-unit:creatinine"}
    own |= {"accept": ["other-unit"], "categories": {"smoker": ["yes", "no"]}}
    task = build_task(load_experiment({"task": own}).config)
    with raises("unknown-category", "'ex'"):
        task.preprocessing.apply(table.assign(smoker="ex"))


def test_declared_categories_keep_their_order_and_make_numbers_categories():
    table = cohort().assign(ward=lambda rows: rows.index % 4 + 1)
    declared = {"smoker": ["yes", "no"], "ward": [4, 1, 2, 3], "died": [1, 0]}
    task = build_task(load_experiment(study(table, {"task.categories": declared})).config)
    found = {each.name: each.categories for each in task.statistics if each.categories}
    assert found == {name: tuple(map(str, labels)) for name, labels in declared.items()}


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"task.categories": {"smoker": ["no"]}}, "unknown-category:smoker"),
        ({"task.classes": ["0", "2"]}, "unknown-class:died"),
        ({"task.limits": {"age": [50, 110]}}, "outside-limits:age"),
        ({"task.limits": {"agee": [0, 110]}}, "unknown-column:agee"),
    ],
)
def test_a_broken_declaration_cannot_be_accepted(changes, key):
    assert stops(study(cohort(), changes | {"task.accept": [key], "task.ranges": {"age": [59, 60]}})) == {key}


def test_a_file_that_lacks_a_column_or_has_text_for_numbers_stops_a_run_and_not_the_statistics():
    Path("sites").mkdir()
    tables = {site: rows.drop(columns="site") for site, rows in cohort().groupby("site")}
    tables |= {"a": tables["a"].drop(columns="smoker"), "b": tables["b"].assign(age="old")}
    for site, rows in tables.items():
        write_table(f"sites/{site}.csv", rows)
    config = experiment("sites", KEYS | {"task.site_column": None})
    assert stops(config) == {"missing-column:smoker", "numbers-and-text:age"}
    assert len(umbel.stats(config)["findings"]) == 2


def test_event_codes_are_matched_or_refused():
    table = survival_study().rename(columns={"hospital": "site"})

    def events(status, changes):
        config = load_experiment(study(table.assign(status=status), SURVIVAL | changes | {"task.test_share": 0})).config
        return build_task(config).load("train").labels.tolist()

    third = table.status.mask((table.status == 0) & (table.index % 2 == 0), 2)
    assert events(table.status.astype(bool), {"task.event_value": "TRUE"}) == table.status.tolist()
    competing = {"task.event_value": "1", "task.categories": {"status": [0, 1, 2]}}
    assert events(third, competing) == table.status.tolist()
    two_codings = table.status + (table.site == "north")
    for status, value in ((third, "1"), (third, None), (two_codings, "2"), (table.status * 0, "dead")):
        with raises("unknown-event-code"):
            events(status, {"task.event_value": value})
    with raises("other-coding", "north"):
        events(two_codings, competing)


def test_a_table_to_predict_is_held_to_the_model():
    table = cohort()
    run = umbel.simulate(study(table, {"task.limits": {"age": [18, 110]}}))
    assert umbel.predict(run, write_table("new.csv", table[:1]), out="one")
    wrong = {
        "unseen-category": table.assign(smoker="ex"),
        "outside-limits": table.assign(age=table.age * 12),
        "other-unit": table.assign(creatinine=table.creatinine * 88.4),
        "likely-missing-code": table.assign(creatinine=table.creatinine.mask(table.index % 20 == 0, 999)),
    }
    for code, frame in wrong.items():
        with raises(code):
            umbel.predict(run, write_table("new.csv", frame), out=code)


def test_a_stored_run_is_not_stopped_by_a_finding():
    run = umbel.simulate(study(cohort()))
    write_table("study.csv", cohort().assign(age=faulty().age))
    assert len(umbel.resume(run, overrides={"rounds": 2}).metrics) == 2


def test_statistics_of_over_a_megabyte_are_stored_and_opened_again():
    labels = np.array([letter * 20_000 for letter in "abcdefghij"])
    table = cohort(120).assign(**{f"d{column}": labels[np.arange(120) // 3 % 10] for column in range(6)})
    run = umbel.simulate(study(table))
    assert (run.folder / "config.toml").stat().st_size > 1 << 20
    assert len(json.loads((umbel.export(run) / "preprocessing.json").read_text())["inputs"]) == 9


@pytest.mark.parametrize("limit", ["columns", "bytes"])
def test_a_table_past_a_limit_is_refused_before_anything_is_written(monkeypatch, limit):
    if limit == "columns":
        monkeypatch.setattr(summary, "MAX_COLUMNS", 3)
    else:
        monkeypatch.setattr("umbel.defaults._MOST_STATISTICS_BYTES", 100)
    with raises("too-many-columns"):
        umbel.simulate(study(cohort()), out="run")
    assert not Path("run").exists()


def test_one_file_at_two_sites_stops_a_simulation_if_its_rows_tell_patients_apart():
    twice = pd.concat([cohort().assign(site=name) for name in ("east", "north")])
    with raises("doubled-rows"):
        load_experiment(study(twice))
    load_experiment(study(twice, {"task.features": ["creatinine"]}))
