"""Findings at real sites: what stops a study, and how little the coordinator learns from the checks."""

import logging

import numpy as np
import pytest

import umbel
from tests.support.errors import logged, raises
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, patients, provision, study
from umbel.client.records.comparisons import MOST_LISTS
from umbel.common.findings import Unsettled
from umbel.common.model.layout import digest
from umbel.common.round import Member
from umbel.common.wire.frames import Action, Instruction
from umbel.data.tables.profiles import profile_of, summed
from umbel.data.tables.summary import Column
from umbel.experiment import before_statistics, make_plan, read_experiment
from umbel.queries.findings import CompareTable

SITE = Member("north", 0, "")


def tables(**north):
    found = {name: patients(seed=seed) for seed, name in enumerate(NAMES)}
    return found | {"north": found["north"].assign(**north)}


def stops(sites, changes=None):
    with pytest.raises(Unsettled) as caught:
        sites.submit(study(changes))
    return {(each.key, each.where) for each in caught.value.findings}, str(caught.value)


@pytest.mark.parametrize("policy", [CHOSEN, CHOSEN | IN_THE_CLEAR], ids=["masked", "clear"])
def test_a_site_tells_codes_and_columns_and_keeps_the_details(policy, caplog):
    faults = {
        "chol": lambda rows: rows.chol / 38.67,
        "age": lambda rows: rows.age.mask(rows.index % 20 == 0, 7777),
        "sex": lambda rows: rows.sex.str.title(),
    }
    sites = provision(tables(**faults), policy)
    with caplog.at_level(logging.WARNING):
        found, message = stops(sites)
    assert found == {(key, "north") for key in ("other-unit:chol", "likely-missing-code:age", "other-spelling:sex")}
    assert ("7777" in message, "7777" in logged(caplog, "likely-missing-code")[0]) == (False, True)


def test_an_accepted_finding_reaches_each_sites_card():
    sites = provision(tables(chol=lambda rows: rows.chol / 38.67), CHOSEN | IN_THE_CLEAR)
    sites.submit(study({"task.accept": ["other-unit:chol"], "rounds": 1}))
    assert "another unit" in sites.card("east")


def test_a_finding_about_a_few_patients_stops_the_study_without_its_code_or_column():
    sites = provision(tables(age=lambda rows: rows.age.mask(rows.index == 3, 999)), CHOSEN | IN_THE_CLEAR)
    public = {"task.public": True, "task.ranges": {"age": [30, 90]}, "task.classes": ["0", "1"]}
    for changes in ({}, public, {"task.limits": {"age": [18, 110]}, "task.accept": ["finding-at-site"]}):
        assert stops(sites, changes)[0] == {("finding-at-site", "north")}
    assert not sites.stats(study({"task.accept": ["likely-missing-code:age"]})).findings


def test_a_category_that_is_too_rare_to_name_is_not_taken_as_missing(tmp_path):
    sites = provision(tables(sex=lambda rows: rows.sex.mask(rows.index < 2, "intersex")), CHOSEN | IN_THE_CLEAR)
    assert stops(sites)[0] == {("unseen-category:sex", "north")}
    assert not any(b"intersex" in bytes(message) for message in sites.messages)
    assert not sites.stats(study({"task.categories": {"sex": ["male", "female", "intersex"]}})).findings


def test_two_codings_of_the_event_are_refused_although_each_site_has_two_codes():
    sites = provision(tables(disease=lambda rows: rows.disease + 1), CHOSEN | IN_THE_CLEAR)
    survival = {"task.kind": "survival", "task.target": None, "task.time": "chol", "task.event": "disease"}
    assert stops(sites, survival | {"task.event_value": "1"})[0] == {("unknown-event-code:disease", "")}


def asker(sites):
    """Return a function that sends north any totals, as a coordinator that cheats would, and gives its findings."""
    config = before_statistics(read_experiment(study({"clients.count": 1}), None).config)
    plan = make_plan(config, "0" * 16).model_dump_json().encode()
    sites.send("north", Instruction(Action.CHECK_TABLE, digest([plan])), plan)

    def ask(columns):
        query = CompareTable(columns)
        question = query.question(SITE)
        reply = sites.send(
            "north", Instruction(Action.COMPARE_TABLE, digest([plan]), 0, question.digest), question.body
        )
        return {each.key for each in query.read(SITE, reply).parts["findings"]}

    return ask


def test_no_totals_tell_two_tables_apart_whose_rounded_profiles_are_equal():
    answers = []
    for number, scale in enumerate((1, 1.002)):
        table = patients().assign(chol=lambda rows, scale=scale: rows.chol * scale)
        ask = asker(provision({"north": table}, CHOSEN | IN_THE_CLEAR, root=f"federation{number}"))
        means = np.geomspace(380, 520, 8)
        others = (profile_of(10**5, mean, 10**5 * (0.23 * mean) ** 2, None) for mean in means)
        answers.append([ask([Column(name="chol", kind="number", profile=summed([each]))]) for each in others])
    assert answers[0] == answers[1]
    assert (answers[0][0], answers[0][-1]) == (set(), {"other-unit:chol"})


def test_a_coordinator_gets_few_guesses_at_a_rare_category():
    table = patients().assign(sex=lambda rows: rows.sex.mask(rows.index < 2, "intersex"))
    ask = asker(provision({"north": table}, CHOSEN | IN_THE_CLEAR))

    def is_right(*guesses):
        return not ask([Column(name="sex", kind="category", categories=dict.fromkeys(guesses, 1))])

    assert is_right("intersex", "other")
    assert not any(is_right(f"guess {number}") for number in range(MOST_LISTS - 1))
    assert (is_right("intersex"), is_right("intersex", "other")) == (False, True)


def test_the_sites_own_check_has_the_details():
    sites = provision({"north": patients().assign(age=lambda rows: rows.age.mask(rows.index == 3, 999))})
    with raises("likely-missing-code", "999"):
        umbel.site(sites.files[0], check=True, experiment=study())
