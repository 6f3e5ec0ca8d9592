"""Newton's method at real sites: the same fit, each site's guards, and a coordinator that asks for too much."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import statsmodels.api as sm
import statsmodels.formula.api as smf

import umbel
from tests.support.errors import raises
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, patients, provision, study
from tests.support.regression import assert_same_fit, fit_of
from umbel.common.failures import Failure
from umbel.common.model.layout import digest
from umbel.common.round import Question, enclosure
from umbel.common.wire.frames import Action, Instruction, Status
from umbel.reports.cohort import read_cohort
from umbel.statistics.regression.model import COMPLETE_ROWS
from umbel.statistics.regression.newton import NewtonServer
from umbel.tasks.splits.folds import Folds

EXACT = {"train": None, "rounds": None, "evaluate": None, "task.test_share": 0}
CLEAR = CHOSEN | IN_THE_CLEAR


def tables():
    return {name: patients(seed=seed) for seed, name in enumerate(NAMES)}


def assert_pooled_fit(run, frames):
    model = smf.glm("disease ~ age + chol + C(sex)", pd.concat(frames), family=sm.families.Binomial())
    expected = model.fit(tol=1e-13)
    assert_same_fit(fit_of(run.path).estimates, expected.params, expected.bse)


def with_two_men(frame):
    return frame.assign(sex=np.where(frame.index < 2, "male", "female"))


def test_under_masks_a_rare_level_is_hidden_in_the_sum_and_each_site_gets_the_fit():
    frames = tables() | {"east": with_two_men(patients())}
    hospitals = provision(frames)
    run = hospitals.submit(study(EXACT))
    assert run.config().secure_aggregation.enabled
    assert_pooled_fit(run, frames.values())
    (delivered,) = hospitals.files[0].parent.glob("state/models/*")
    assert (umbel.export(delivered) / "coefficients.csv").read_text() == (run.path / "coefficients.csv").read_text()


@pytest.mark.parametrize(
    ("frame", "failure"),
    [
        (patients(3), Failure.TOO_FEW_PATIENTS),
        (patients(11), Failure.TOO_MANY_COEFFICIENTS),
        (patients().assign(disease=lambda rows: 1 * (rows.index < 2)), Failure.RARE_OUTCOME),
        (with_two_men(patients()), Failure.RARE_LEVEL),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_in_the_clear_a_site_under_its_least_sizes_declines_and_is_named(frame, failure):
    frames = tables()
    hospitals = provision(frames | {"east": frame}, CLEAR)
    run = hospitals.submit(study(EXACT))
    fit = fit_of(run.path)
    assert (fit.sites, fit.declined) == (["north", "south"], {"east": failure.value})
    assert_pooled_fit(run, [frames["north"], frames["south"]])
    assert ask(hospitals, run, np.zeros((2, 1, 6))).failure is failure  # though the coordinator ignores its objection


def ask(hospitals, run, coefficients, site="east"):
    question = {"asked": np.array([1, 1]), "coefficients": coefficients}
    body, body_digest, *_ = enclosure(safetensors.numpy.save(question))(Question())
    return hospitals.send(site, Instruction(Action.TRAIN, digest([run.plan(run.config())]), 1, body_digest), body)


def test_a_site_bounds_the_coefficients_and_the_questions_of_a_run():
    hospitals = provision(tables(), CLEAR)
    run = hospitals.submit(study(EXACT))
    for coefficients in (np.full((2, 1, 6), 101.0), np.full((2, 1, 6), np.nan), np.zeros(3)):
        assert ask(hospitals, run, coefficients).failure is Failure.INSTRUCTION
    assert ask(hospitals, run, np.full((2, 1, 6), 0.5)).status is Status.OK
    (count,) = hospitals.files[0].parent.glob("state/runs/*/questions.txt")
    count.write_text(count.read_text() + "x\n" * 50)
    assert ask(hospitals, run, np.full((2, 1, 6), 0.25)).status is Status.REFUSED


@pytest.fixture
def totals(monkeypatch):
    """The totals that the coordinator has seen, by round."""
    seen = []
    advance = NewtonServer.advance
    monkeypatch.setattr(NewtonServer, "advance", lambda server, total: seen.append(total) or advance(server, total))
    return seen


def test_the_complete_cases_are_withheld_if_their_difference_would_be_one_patient(totals):
    frames = tables()
    frames["east"].loc[0, "chol"] = np.nan
    fit = fit_of(provision(frames).submit(study(EXACT)).path)
    assert fit.complete_cases is None
    assert "no complete-case fit" in fit.notes[-1]
    # The other sites' complete rows, taken from all the rows, would leave east's own sums without their mask.
    assert not any(total["sizes"][COMPLETE_ROWS, 0] or total["matrix"][COMPLETE_ROWS].any() for total in totals)


def test_the_statistics_less_the_fit_are_not_the_record_of_a_patient_without_an_outcome(totals):
    frames = tables()
    frames["east"].loc[0, ["age", "disease"]] = [89, np.nan]
    run = provision(frames).submit(study(EXACT))
    # The inputs are centred on the statistics' means, so a sum other than zero would be the missing patient's value.
    assert totals[0]["totals"][0, 1:3] == pytest.approx([0, 0], abs=1e-6)
    assert read_cohort(run.path).rows == fit_of(run.path).estimates.rows == 599


def test_a_site_declines_to_fit_one_patient_fewer_than_it_has_described():
    frames = tables()
    frames["east"].loc[0, "chol"] = np.nan
    hospitals = provision(frames, CLEAR)
    hospitals.stats(study(EXACT))
    fit = fit_of(hospitals.submit(study(EXACT | {"task.incomplete": "drop"})).path)
    assert fit.declined == {"east": Failure.NEAR_EARLIER_GROUP.value}


def test_in_the_clear_no_sums_differ_by_a_few_test_patients(monkeypatch):
    def tested(folds, names, share):
        return np.arange(len(names)) < {200: 2, 201: 20, 202: 50}[len(names)]

    monkeypatch.setattr(Folds, "tested", tested)
    frames = {name: patients(200 + seed, seed) for seed, name in enumerate(NAMES)}
    frames["north"].loc[:19, "disease"] = [1] + [0] * 19
    run = provision(frames, CLEAR).submit(study(EXACT | {"task.test_share": 0.2, "evaluate.sites": False}))
    assert fit_of(run.path).declined == {"east": Failure.FEW_HELD_OUT.value}
    assert read_cohort(run.path).declined == dict.fromkeys(["east", "north"], Failure.FEW_HELD_OUT.value)


def test_a_fit_never_goes_on_without_one_of_its_sites():
    hospitals = provision(tables(), CLEAR)
    run = hospitals.submit(study(EXACT | {"task.solver": "newton", "rounds": 2}))
    run.write_config(run.config().model_copy(update={"rounds": 50}))
    everyone = hospitals.files
    hospitals.files = everyone[1:]
    with raises("site-missing-from-fit", "east"):
        hospitals.work(run)
    hospitals.files = everyone
    hospitals.work(run)
    assert_pooled_fit(run, tables().values())


def test_a_site_that_tells_no_statistics_refuses_the_fit():
    hospitals = provision(tables(), CLEAR | {"policy.figures": ["loss"]})
    public = {
        "task.public": True,
        "task.ranges": {"age": [30, 90]},
        "task.classes": ["0", "1"],
        "task.features": ["age"],
    }
    with raises("sites-missing", "policy.figures"):
        hospitals.submit(study(EXACT | public))
