"""The cohort of a finished run, and of real sites whose coordinator is curious or lies."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from statsmodels.duration.survfunc import survdiff

import umbel
from tests.support.cohorts import SURVIVAL, characteristic, cohort_of, trial
from tests.support.errors import logged, raises
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, provision, study, table_keys
from umbel.client.site import Site
from umbel.common.failures import Failure
from umbel.common.model.layout import digest
from umbel.common.round import Member
from umbel.common.wire.frames import Instruction, Reply, Status
from umbel.deployment.requests import pending_requests
from umbel.experiment import before_statistics, make_plan, read_experiment
from umbel.queries.cohort import CohortCuts, CohortOutline, CohortSums, Wanted
from umbel.reports.cohort import baseline_notes, cohort_files, read_cohort
from umbel.server.folder import RunFolder

BY_ARM = SURVIVAL | {"task.target": None, "task.by": "arm"}
CLEAR = CHOSEN | IN_THE_CLEAR


def tables(count=300):
    return {name: trial(count, seed) for seed, name in enumerate(NAMES)}


def hospitals_of(frames, policy):
    return provision(frames, table_keys(next(iter(frames.values())).columns) | policy)


def planned(changes):
    return before_statistics(read_experiment(study(BY_ARM | changes), None).config)


def described(hospitals, changes={}):  # noqa: B006
    """Do the job of `umbel stats --coordinator`."""
    run = RunFolder.create(Path(f"job-{len(list(Path().glob('job-*')))}"), planned(changes))
    run.set_status()
    hospitals.work(run, "cohort")
    return read_cohort(run.path)


class Coordinator:
    """Asks one site whatever it likes, under a plan that the site admits."""

    def __init__(self, hospitals, changes={}):  # noqa: B006
        self.site = Site(hospitals.files[0])
        self.plan = make_plan(planned(changes), "0" * 16).model_dump_json().encode()
        self.outline = self.ask(CohortOutline(0, self.plan))["outline"].outline

    def ask(self, query):
        member = Member("east", 0, "")
        question = query.question(member)
        instruction = Instruction(query.action, digest([self.plan]), 0, question.digest)
        reply = Reply.decode(self.site.answer(instruction.encode(), question.body))
        return query.read(member, reply).parts if reply.status is Status.OK else reply.failure


@pytest.mark.parametrize("policy", [CLEAR, CHOSEN], ids=["clear", "masked"])
def test_a_run_at_real_sites_stores_the_pooled_cohort_before_it_delivers_the_model(policy):
    frames = tables(600)
    hospitals = hospitals_of(frames, policy)
    run = hospitals.submit(study(BY_ARM | {"rounds": 1, "evaluate.sites": False, "train.steps": 1}))
    cohort = read_cohort(run.path)
    pooled = pd.concat(frames, names=["site"]).reset_index(level=0)
    assert (cohort.sites, cohort.declined, cohort.rows, cohort.complete_rows) == (list(NAMES), {}, 1800, 1800)
    assert cohort.outcomes == {"event": pooled.died.sum(), "censored": 1800 - pooled.died.sum()}
    for found, expected in zip(cohort.baseline, cohort_of(pooled.drop(columns="site"), BY_ARM).baseline, strict=True):
        assert (found.name, found.smd) == (expected.name, pytest.approx(expected.smd))
        for own, theirs in zip(found.groups, expected.groups, strict=True):
            assert (own.levels, own.mean, own.quartiles) == (theirs.levels, pytest.approx(theirs.mean), None)
    test = cohort.survival.log_rank
    assert (test.chi_squared, test.p_value) == pytest.approx(
        survdiff(pooled.days, pooled.died, pooled.arm, strata=pooled.site)
    )
    for curve, (_, own) in zip(cohort.survival.curves, pooled.groupby("arm"), strict=True):
        exact = KaplanMeierFitter().fit(own.days, own.died).survival_function_at_times(curve.times)
        assert curve.survival == pytest.approx(exact.tolist(), abs=0.02)
        assert curve.at_risk[1:] == [(own.days > time).sum() for time in curve.times[:-1]]
        assert len(curve.times) >= 3
        assert not {1, 2, 3, 4} & {*curve.events, *curve.censored}
    sent = [
        json.loads(line)
        for line in hospitals.files[0].with_name("state").joinpath("sent.jsonl").read_text().splitlines()
    ]
    masked = {line["action"]: line["masked"] for line in sent}
    assert masked["cohort_sums"] == (policy is CHOSEN)
    assert list(masked).index("cohort_sums") < list(masked).index("deliver")
    assert all((run.path / name).exists() for name in ("baseline.csv", "survival.csv", "survival.svg"))


@pytest.mark.slow
def test_an_exact_fits_cohort_leaves_out_the_site_that_has_declined_the_fit():
    frames = tables() | {"west": trial(100).assign(stage=["I"] + ["II"] * 99)}
    experiment = study(BY_ARM | {"clients.count": 4, "evaluate.sites": False, "task.test_share": 0})
    del experiment["train"], experiment["rounds"]
    cohort = read_cohort(hospitals_of(frames, CLEAR).submit(experiment).path)
    assert (cohort.sites, cohort.rows, cohort.declined) == (list(NAMES), 900, {"west": Failure.RARE_LEVEL.value})


def test_a_site_that_can_split_no_interval_gives_the_totals_and_an_empty_curve():
    east = trial(20).assign(arm=["a", "b"] * 10, died=[0, 0, 1, 1] * 5, days=range(50, 1050, 50))
    cohort = described(hospitals_of({"east": east}, CLEAR), {"clients.count": 1, "task.time_grid": [500]})
    assert [(curve.total_events, curve.times) for curve in cohort.survival.curves] == [(5, []), (5, [])]
    assert ElementTree.fromstring(cohort_files(cohort)["survival.svg"]).tag.endswith("svg")


def test_sites_that_decline_are_named_and_the_rest_are_described():
    frames = tables() | {"tiny": trial(3), "lopsided": trial(60).assign(arm=["drug"] + ["placebo"] * 59)}
    frames["gappy"] = trial(300).assign(died=lambda frame: frame.died.where(frame.index > 0))
    cohort = described(hospitals_of(frames, CLEAR), {"clients.count": 6})
    reasons = {"tiny": Failure.TOO_FEW_PATIENTS, "lopsided": Failure.SMALL_GROUP}
    assert cohort.declined == {site: reason.value for site, reason in reasons.items()}
    assert (cohort.sites, cohort.rows) == (sorted([*NAMES, "gappy"]), 1199)
    assert all(site in " ".join(baseline_notes(cohort)) for site in frames)


@pytest.mark.slow
def test_under_masks_no_total_leaves_out_a_site_that_the_plain_statistics_have():
    frames = tables() | {"west": trial(60).assign(arm=["drug"] + ["placebo"] * 59)}
    hospitals = hospitals_of(frames, CHOSEN | {"policy.min_peers": 2})
    cohort = described(hospitals, {"clients.count": 4})
    assert (cohort.rows, list(cohort.declined), cohort_files(cohort)) == (None, ["west"], {})
    assert "cohort_sums" not in hospitals.files[0].with_name("state").joinpath("sent.jsonl").read_text()
    frames["west"].head(3).to_csv(hospitals.files[3].with_name("patients.csv"), index=False)
    assert described(hospitals, {"clients.count": 4}).sites == list(NAMES)


@pytest.mark.slow
def test_a_table_by_site_is_given_only_in_the_clear():
    hospitals = hospitals_of(tables(), CHOSEN)
    assert set(described(hospitals, {"task.by": "hospital"}).declined.values()) == {Failure.SITE_UNDER_MASKS.value}
    hospitals.edit(IN_THE_CLEAR)
    groups = described(hospitals, {"task.by": "hospital"}).groups
    assert [(each.name, each.rows) for each in groups] == [(name, 300) for name in NAMES]


@pytest.mark.parametrize("policy", [CLEAR, CHOSEN], ids=["clear", "masked"])
def test_a_variable_with_a_small_cell_has_no_percentage_or_mean_of_the_other_sites(policy):
    frames = {name: frame.assign(dose=10.0, weight=frame.age + 5) for name, frame in tables().items()}
    frames["east"].loc[0, ["stage", "dose", "weight"]] = ["a rare stage", 77.0, np.nan]
    hospitals = hospitals_of(frames, policy)
    cohort = described(hospitals)
    withheld = {each.name for each in cohort.baseline if each.overall is None and "east" in each.withheld}
    assert withheld == ({"stage", "dose", "weight"} if policy is CLEAR else {"dose"})
    assert not any(b"a rare stage" in bytes(message) for message in hospitals.messages)
    if policy is CHOSEN:
        levels = characteristic(cohort, "stage").overall.levels
        shown = {level: share.percent for level, share in levels.items() if share}
        percents = 100 * pd.concat(frames).stage.value_counts(normalize=True)
        assert (len(shown), shown) == (2, pytest.approx(percents[list(shown)].to_dict()))


def test_two_tables_never_differ_by_one_patient():
    east = trial(600)
    east["given"] = east.arm.where(east.index > 0, "placebo" if east.arm[0] == "drug" else "drug")
    east["detail"] = east.given + east.smoker.astype(str)  # two of its groups together are nearly an arm
    hospitals = hospitals_of({"east": east}, CLEAR)

    def declined(by):
        return list(described(hospitals, {"clients.count": 1, "task.by": by}).declined.values())

    near = [Failure.NEAR_EARLIER_GROUP.value]
    assert [declined(by) for by in ("arm", "given", "detail", "smoker", "arm")] == [[], near, near, [], []]
    east.iloc[1:].to_csv(hospitals.files[0].with_name("patients.csv"), index=False)
    assert [declined(by) for by in ("arm", "stage")] == [near, near]


def test_a_site_declines_if_one_patient_has_changed_since_its_plain_statistics():
    hospitals = hospitals_of({"east": (east := trial())}, CLEAR)
    hospitals.stats(study(BY_ARM | {"clients.count": 1}))
    east.assign(age=east.age.where(east.index > 0, 44.4)).to_csv(
        hospitals.files[0].with_name("patients.csv"), index=False
    )
    assert described(hospitals, {"clients.count": 1}).declined == {"east": Failure.NEAR_EARLIER_GROUP.value}


@pytest.mark.slow
def test_no_two_grids_count_a_few_patients_between_them():
    hospitals = hospitals_of({"east": (east := trial(600))}, CLEAR)
    answered = {0, np.inf}
    for shift in range(0, 24, 4):
        grid = list(range(200 + shift, 1500, 200))
        cohort = described(hospitals, {"clients.count": 1, "task.time_grid": grid})
        answered |= {time for curve in cohort.survival.curves for time in curve.times}
    assert len(answered) > 5
    for _, own in east.groupby(["arm", "died"]):
        assert not {1, 2, 3, 4} & set(pd.cut(own.days, sorted(answered)).value_counts())


def test_a_site_sums_nothing_that_it_has_not_offered():
    east = trial().assign(dose=[77.0] + [10.0] * 299)
    coordinator = Coordinator(hospitals_of({"east": east}, CLEAR))
    outline = coordinator.outline
    cuts = coordinator.ask(CohortCuts(0, Wanted(outline=outline)))["cuts"]

    def asking(cuts=cuts, **changes):
        return coordinator.ask(CohortSums(0, Wanted(outline=outline.model_copy(update=changes), cuts=cuts)))

    def changed(name, **changes):
        return tuple(each.model_copy(update=changes) if each.name == name else each for each in outline.variables)

    cheats = [
        asking(cuts=tuple(range(200))),
        asking(cuts=cuts[::-1]),
        asking(horizon=outline.horizon + 1),
        asking(variables=changed("dose", withheld="")),
        asking(variables=changed("age", kind="category", levels=(str(east.age[0]),))),
        asking(groups=("drug",)),
    ]
    assert cheats == [Failure.INSTRUCTION] * 6
    assert asking()["sums"]["rows"].sum() == 300


def test_a_site_that_tells_no_statistics_declines_and_the_operator_of_another_is_told_what_leaves():
    hospitals = hospitals_of({"east": trial()}, CLEAR | {"policy.figures": ["examples"]})
    assert described(hospitals, {"clients.count": 1}).declined == {"east": Failure.STATISTICS_WITHHELD.value}
    hospitals.edit({"policy.figures": None, "policy.approval": True})
    assert described(hospitals, {"clients.count": 1}).declined == {"east": Failure.AWAITS_APPROVAL.value}
    (request,) = pending_requests(Site(hospitals.files[0]).settings, hospitals.files[0])
    assert request.count("each group of arm") == 3


def simulated(changes, out):
    task = {"name": "tabular", "path": "trial.csv", "target": "died", "features": ["age"]}
    table = {"rounds": 1, "task": task, "clients": {"count": 3}, "train": {"steps": 1}}
    return umbel.simulate(table, overrides={"simulation.engine": "local", **changes}, out=out).folder


def test_a_simulation_stores_its_cohort_unless_it_is_private_and_never_fails_for_it(caplog):
    (frame := trial()).to_csv("trial.csv", index=False)
    cohort = read_cohort(folder := simulated({}, "plain"))
    assert (cohort.by, cohort.outcomes["1"]) == ("died", frame.died.sum())
    assert read_cohort(simulated({"task.by": "days"}, "many-groups")) is None
    assert len(logged(caplog, "no-cohort")) == 1
    privacy = {"privacy.unit": "client", "privacy.noise_multiplier": 1.0, "privacy.clip": 1.0}
    public = {"task.ranges": {"age": [20, 90]}, "task.classes": ["0", "1"]}
    assert not list(simulated(privacy | public, "private").glob("[bc][ao][sh]*"))
    for text, code in (('{"format": 2}', "newer-format"), ('{"format": 1, "rows": "many"}', "damaged-file")):
        (folder / "cohort.json").write_text(text)
        with raises(code):
            read_cohort(folder)


def test_stats_writes_the_page_and_the_files_with_the_users_text_as_text():
    trial(arms=("<b>&\x07", "=1+1")).to_csv("trial.csv", index=False)
    table = {"task": {"name": "tabular", "path": "trial.csv"}, "clients": {"count": 1}}
    found = umbel.stats(table, by="arm", overrides=SURVIVAL, out="page.html")
    assert json.loads(json.dumps(found, allow_nan=False))["cohort"]["by"] == "arm"
    assert "<b>&" not in Path("page.html").read_text()
    assert "'=1+1" in pd.read_csv("page-baseline.csv").columns
    assert set(pd.read_csv("page-survival.csv").group) == {"<b>&\x07", "'=1+1"}
    assert "<b>& " in ElementTree.parse("page-survival.svg").getroot().itertext()
    assert "cohort" not in umbel.stats("trial.csv")
