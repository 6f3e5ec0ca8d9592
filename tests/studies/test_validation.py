from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.metrics import roc_auc_score

import umbel
from tests.support.errors import raises
from tests.support.hospitals import edit
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, patients, provision
from tests.support.provisioned import study as hospital_study
from tests.support.runs import blobs, rows
from tests.support.tables import experiment, study, write_table
from umbel.server.folder import RunFolder

COORDINATOR = "federation/coordinator"
EXACT = {"train": None, "rounds": None}


def never(*_):
    raise AssertionError("a finished run is made again")


@pytest.fixture
def hospitals(monkeypatch):
    """Provision real sites, and let them serve the coordinator's queue within this process."""

    def start(names, changes):
        sites = provision({name: patients(seed=seed) for seed, name in enumerate(names)}, CHOSEN | changes)
        monkeypatch.setattr("umbel.deployment.submission.require_serving", lambda folder: None)
        monkeypatch.setattr(
            "umbel.deployment.submission.submit_run", lambda _, run, job="", **more: sites.work(run, job)
        )
        return sites

    return start


def test_each_site_is_scored_by_a_model_and_a_preprocessing_that_never_saw_it():
    frame = study().dropna()
    config = experiment(write_table("study.csv", frame), EXACT | {"clients": None})
    found = umbel.compare(config, out="out", leave_one_out=True)
    for site, own in frame.groupby("hospital"):
        others = frame[frame.hospital != site]
        fit = smf.logit("ill ~ age + marker + smoker", others).fit(disp=False)
        results = found["tests"][site]
        auroc = results["metrics"]["auroc"]
        assert (results["n"], results["events"]) == (len(own), own.ill.sum())
        assert auroc["value"] == pytest.approx(roc_auc_score(own.ill, fit.predict(own)), abs=1e-5)
        assert auroc["low"] < auroc["value"] < auroc["high"]
        statistics = RunFolder(Path("out/without", site)).config().task.options["statistics"]
        assert statistics[0]["mean"] == pytest.approx(others.age.mean())
    assert {row["tested_on"] for row in rows("out/leave-one-out.csv")} == {*NAMES, "mean, weighted by n"}
    assert umbel.compare(config, out="out", leave_one_out=True, on_round=never) == found
    assert len(list(Path("out").glob("without/*/evaluations/*"))) == 3


def test_a_category_that_only_the_left_out_site_has_gets_no_input_and_stops_nothing():
    frame = study().query("hospital != 'south'")
    frame.loc[frame.index[frame.hospital == "east"][:12], "smoker"] = "pipe"
    config = experiment(write_table("study.csv", frame), EXACT | {"task.penalty": 1})
    assert umbel.compare(config, out="out", leave_one_out=True)["mean"]["n"] == len(frame)
    assert "pipe" not in Path("out/without/east/config.toml").read_text()


def test_cross_validation_from_the_command_line_tests_every_row(command):
    write_table("study.csv", frame := study().assign(hospital=["tiny", *["large"] * 239]))
    Path("study.toml").write_text(
        '[task]\nname = "tabular"\npath = "study.csv"\ntarget = "ill"\nsite_column = "hospital"'
    )
    status, printed, _ = command("compare", "study.toml", "--folds", "2", "--out", "out")
    *folds, mean = (row for row in rows("out/cross-validation.csv") if row["metric"] == "auroc")
    sizes, values = ([float(row[key]) for row in folds] for key in ("n", "value"))
    assert (status, "fold 2" in printed, sum(sizes), int(mean["events"])) == (0, True, len(frame), frame.ill.sum())
    assert float(mean["lower"]) < float(mean["value"]) == pytest.approx(np.average(values, weights=sizes), abs=1e-5)


def test_a_site_whose_absence_leaves_no_fit_is_a_row_that_says_so_and_there_is_no_mean():
    frame = study().query("hospital != 'south'")
    frame.loc[frame.hospital == "east", "ill"] = 0
    found = umbel.compare(
        experiment(write_table("study.csv", frame), EXACT | {"task.classes": ["0", "1"]}), out="out", leave_one_out=True
    )
    assert (found["tests"]["north"]["no_fit"], "mean" in found) == (True, False)
    assert found["tests"]["east"]["metrics"]["auroc"]["value"] is None
    assert "no fit" in Path("out/leave-one-out.html").read_text()


@pytest.mark.parametrize(
    ("changes", "options", "code"),
    [
        ({}, {"folds": 1}, "fold-count"),
        ({}, {"folds": 3, "coordinator": COORDINATOR}, "fold-count"),
        ({}, {"folds": 2, "leave_one_out": True}, "bad-arguments"),
        ({"clients.holdout": 0.2}, {"folds": 2}, "folds-with-holdout"),
        (None, {"folds": 2}, "not-a-table"),
        ({"evaluate.validation": 0.1}, {"leave_one_out": True}, "validation-has-left-out-site"),
        ({"clients.partition": "iid"}, {"leave_one_out": True}, "no-site-names"),
        ({"clients.sites": ["east"]}, {"leave_one_out": True}, "site-count"),
        ({"secure_aggregation.enabled": True}, {"leave_one_out": True, "coordinator": COORDINATOR}, "needs-clear-sums"),
    ],
)
def test_what_cant_be_validated_is_refused_before_any_work(changes, options, code):
    config = blobs() if changes is None else experiment(write_table("study.csv", study()), changes)
    with raises(code):
        umbel.compare(config, out="out", **options)
    assert not Path("out").exists()


def test_one_real_site_that_demands_masks_stops_leave_one_out_before_any_site_reads_its_data(hospitals):
    sites = hospitals(NAMES, {})
    for file in sites.files[1:]:
        edit(file, IN_THE_CLEAR)
    with raises("needs-clear-sums", "east"):
        umbel.compare(hospital_study(EXACT), out="out", coordinator=COORDINATOR, leave_one_out=True)
    assert len(sites.messages) == 2 * 3  # one question and one answer each
    assert not Path("out").exists()


@pytest.mark.slow
def test_real_sites_that_send_clear_sums_are_left_out_in_turn(hospitals):
    hospitals(NAMES, IN_THE_CLEAR)
    found = umbel.compare(hospital_study(EXACT), out="out", coordinator=COORDINATOR, leave_one_out=True)
    others = pd.concat([patients(seed=seed) for seed in (1, 2)], ignore_index=True)
    fit = smf.logit("disease ~ age + chol + sex", others).fit(disp=False)
    expected = roc_auc_score(patients().disease, fit.predict(patients()))
    assert found["tests"]["east"]["metrics"]["auroc"]["value"] == pytest.approx(expected, abs=1e-4)
    assert found["mean"]["n"] == 600


@pytest.mark.slow
def test_a_real_sites_own_model_is_paired_only_where_it_may_be_scored(hospitals):
    sites = hospitals(NAMES[:2], {})
    edit(sites.files[0], {"policy.share_own_model": True})
    found = umbel.compare(hospital_study(EXACT | {"clients.count": 2}), out="out", coordinator=COORDINATOR)
    assert [own["difference"]["sites"] for own in found["alone"].values()] == [["east", "north"], ["north"]]
    assert "lacks the patients of east" in Path("out/comparison.html").read_text()


@pytest.mark.slow
def test_real_sites_cross_validate_under_masks(hospitals):
    hospitals(NAMES, {})
    found = umbel.compare(hospital_study(EXACT), out="out", coordinator=COORDINATOR, folds=2)
    auroc = found["mean"]["metrics"]["auroc"]
    assert (found["mean"]["n"], auroc["low"] < auroc["value"] < auroc["high"]) == (600, True)
    assert RunFolder(Path("out/fold=1")).config().secure_aggregation.enabled


@pytest.mark.slow
def test_the_peers_refuse_a_coordinator_that_fits_with_and_without_a_masked_site(hospitals):
    sites = hospitals([*NAMES, "west"], {})
    plain = EXACT | {"task.test_share": 0, "evaluate.sites": False, "clients.count": 4}
    sites.submit(hospital_study(plain | {"clients.sites": list(NAMES)}))
    second = hospital_study(plain)
    with raises("no-statistics", "policy.revealed_peers", "west"):
        sites.submit(second)
    with raises("no-statistics", "clients.sites"):
        sites.submit(hospital_study(plain | {"clients.count": 3}))
    sites.edit({"policy.revealed_peers": ["west"]})
    assert sites.submit(second).ended_well()
    sites.edit({"policy.revealed_peers": None})
    with raises("no-statistics", "policy.revealed_peers", "west"):  # now the fit at all four is the earlier one
        sites.submit(hospital_study(plain | {"clients.sites": list(NAMES)}))
