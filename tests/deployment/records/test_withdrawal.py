"""Withdrawing a site: what is listed, what is deleted, and what stays."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import umbel
from tests.support.cohorts import SURVIVAL, trial
from tests.support.errors import raises
from tests.support.hospitals import TRUSTING, submit, write_hospital
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, patients, provision, study, table_keys
from tests.support.queued import COORDINATOR, Service
from tests.support.runs import CLIENT_DP, QUAFL, ROOT, participation, rows, same_bits, simulate, weights
from umbel.cli.main import app
from umbel.common.storage.files import exclusive
from umbel.common.storage.trail import record
from umbel.deployment.withdrawal.site import WithdrawnSite
from umbel.reports.cohort import read_cohort
from umbel.reports.scores.site_results import metric_text
from umbel.server.folder import RunFolder
from umbel.server.scoring.external import require_external

CLEAR = CHOSEN | IN_THE_CLEAR


def contents(*folders):
    """Return the bytes of each file, with those of any file that a page embeds."""
    found = {}
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        raw = path.read_bytes()
        found[path] = b"".join([raw, *map(base64.b64decode, re.findall(rb"base64,([\w+/=]+)", raw))])
    return found


def holders(texts, *folders):
    return sorted({str(path) for path, raw in contents(*folders).items() for text in texts if text.encode() in raw})


def scores_of(results, site):
    """Return a site's loss as the data files have it, and two intervals as the pages show them."""
    metrics = results["sites"][site]["metrics"]
    return [
        str(metrics["loss"]["value"]),
        *(metric_text(metrics[name]).partition(" ")[2] for name in ("loss", "auroc")),
    ]


def withdraw(site="north", search=("results",)):
    found = umbel.withdraw(site, coordinator=COORDINATOR, search=search, confirm=True)
    assert found["failed"] == []
    return found


def listed(found, key="runs", value="contribution"):
    return {Path(each["folder"]).name: each[value] for each in found[key]}


@pytest.mark.slow
def test_no_byte_of_a_sites_results_stays_and_the_other_sites_lose_none(monkeypatch):
    tables = {name: patients(seed=seed) for seed, name in enumerate([*NAMES, "north-2"])}
    tables["north"]["chol"] += 7.7731
    Service(monkeypatch, provision(tables, CLEAR | {"policy.share_own_model": True}))
    real = {"coordinator": COORDINATOR}
    changes = {"clients.count": 4, "clients.holdout": 0.3, "task.by": "hospital", "adapt.epochs": 1, "rounds": 1}
    experiment = study(changes)
    Path("results").mkdir()
    statistics = umbel.stats(experiment, out="results/statistics.html", **real)
    run = RunFolder(umbel.submit(experiment, out="results/run", **real).folder)
    adapted = umbel.adapt(run.path, **real)
    umbel.export(run.path, out="results/export")
    without = study(changes | {"clients.sites": ["east", "south"]})
    umbel.submit(without, out="results/without", **real)
    umbel.evaluate("results/without", external=["north"], **real)
    (external,) = map(RunFolder, Path("results/without/evaluations").iterdir())
    shutil.copy("results/statistics.html", "results/copy.html")

    def planted(site):
        mean = statistics["sites"][site]["columns"]["chol"]["mean"]
        (row,) = (row for row in rows(run.path / "baseline.csv") if row["Characteristic"].startswith("chol, mean"))
        score = adapted["sites"][site]["scores"]["alone"]
        return [str(mean), row[site], *scores_of(run.site_results(), site), f"{site},alone,{score}", f",{site},server"]

    secrets = [*planted("north"), scores_of(external.site_results(), "north")[0], "<td>north</td><td>200"]
    others = {text: holders([text], "results") for site in ("east", "north-2") for text in planted(site)}
    assert all(holders([text], "results", COORDINATOR) for text in secrets)
    model = weights(run.path)
    before = contents("results", COORDINATOR, "federation/sites")
    found = umbel.withdraw("north", **real)
    assert listed(found) == {"run": "trained it", "without": "answered, and did not train"}
    assert (listed(found, "exports", "run"), len(found["documents"])) == ({"export": str(run.path)}, 1)
    assert contents("results", COORDINATOR, "federation/sites") == before

    withdraw(search=["."])
    assert holders(secrets, "results", COORDINATOR) == []
    assert {text: holders([text], "results") for text in others} == others
    assert not (COORDINATOR / "sites/north.pub").exists()
    assert all(path.read_bytes() == raw for path, raw in before.items() if "sites/north/state" in str(path))
    assert (same_bits(weights(run.path), model), (external.path / "performance.json").exists()) == (True, False)
    remaining = [own["metrics"]["loss"]["value"] for own in run.site_results()["sites"].values() if "metrics" in own]
    assert run.site_results()["summary"]["loss"]["unweighted_mean"] == pytest.approx(sum(remaining) / 3)
    once = contents("results")
    assert listed(withdraw()) == listed(found)
    assert contents("results") == once
    assert "trained at 4 real" in (umbel.export(run.path) / "model_card.md").read_text()
    with raises("site-has-trained"):
        require_external(run, ["north"])
    actions = [line["action"] for line in umbel.audit(COORDINATOR)["entries"]]
    assert actions[-5:] == ["withdraw", "revoke-site", "end-withdrawal", "withdraw", "end-withdrawal"]


@pytest.mark.slow
@pytest.mark.long
def test_comparisons_lose_the_sites_scores_and_its_own_model(monkeypatch):
    Service(monkeypatch, provision(changes=CLEAR | {"policy.share_own_model": True}))
    experiment = study({"rounds": 1})
    found = umbel.compare(experiment, out="results/compared", coordinator=COORDINATOR)
    left_out = umbel.compare(experiment, out="results/left-out", coordinator=COORDINATOR, leave_one_out=True)
    every = [found["federated"], *found["alone"].values(), {"sites": left_out["tests"]}]
    secrets, others = ([text for each in every for text in scores_of(each, site)] for site in ("north", "east"))
    assert all(holders([text], "results") for text in secrets)
    umbel.export("results/compared/alone/north", out="results/own")
    assert [Path(each["path"]).name for each in withdraw()["delete_by_hand"]] == ["own"]
    assert holders(secrets, "results", COORDINATOR) == []
    assert all(holders([text], "results") for text in others)
    assert [path.parent.name for path in sorted(Path("results/compared").glob("alone/*/model.*"))] == ["east", "south"]
    for path in Path("results").rglob("config.toml"):
        umbel.report(path.parent)


@pytest.mark.slow
def test_a_survival_curve_of_the_site_goes_from_the_run_and_its_export(monkeypatch):
    tables = {name: trial(300, seed) for seed, name in enumerate(NAMES)}
    Service(monkeypatch, provision(tables, table_keys(tables["east"].columns) | CLEAR))
    changes = SURVIVAL | {"task.target": None, "task.by": "hospital", "train": None, "rounds": 20}
    umbel.export(umbel.submit(study(changes), out="results/run", coordinator=COORDINATOR).folder, out="results/export")
    assert "| north |" in Path("results/export/model_card.md").read_text()
    withdraw()
    assert [curve.group for curve in read_cohort(Path("results/run")).survival.curves] == ["east", "south"]
    assert {row["group"] for row in rows("results/export/survival.csv")} == {"east", "south"}
    assert holders(["| north |", "\nnorth,"], "results/export") == []
    assert [path.name for path in Path("results").rglob("*.svg") if "north" in path.read_text()] == []


@pytest.mark.slow
def test_a_numbered_site_is_not_taken_for_a_group_or_a_count(monkeypatch):
    tables = {str(number): patients(seed=number) for number in range(3)}
    Service(monkeypatch, provision(tables, CLEAR))
    run = RunFolder(umbel.submit(study({"rounds": 1}), out="results/run", coordinator=COORDINATOR).folder)
    umbel.export(run.path, out="results/export")
    cohort, table = read_cohort(run.path), rows("results/export/baseline.csv")
    assert [group.name for group in cohort.groups] == ["0", "1"]
    withdraw("1")
    assert (read_cohort(run.path), rows("results/export/baseline.csv")) == (cohort, table)
    site = WithdrawnSite("1")
    assert site.without_cohort(cohort.model_copy(update={"by_site": None})).groups == cohort.groups
    assert site.unnamed("1 of 3 sites have answered") == "1 of 3 sites have answered"


def hospitals(names=("east", "north", "south"), policy=TRUSTING):
    umbel.provision("federation", address="localhost", sites=names)
    return [write_hospital(name, policy) for name in names]


@pytest.mark.parametrize("strategy", [{}, {"strategy.name": "fedbuff", "clients.per_round": 1}])
def test_a_run_that_crashed_in_mid_round_resumes_without_the_site(strategy):
    east, north, south = hospitals()
    run = submit(
        [east, north, south], {"privacy": None, "uplink.codec": "topk", "rounds": 3} | strategy, out="results/a"
    )
    alone = [row["round"] for row in participation(run.path) if row["site"] == "north"] if strategy else []
    with (run.path / "traffic.csv").open("a") as file:
        file.write("4,server,east,1\n4,ser")
    withdraw()
    assert [str(line["round"]) for line in run.metrics() if "train_loss" not in line] == alone
    assert holders(["north"], run.path) == [str(run.path / "run.json")]
    submit([east, south], {"rounds": 4, "strategy.join_timeout": 0.01}, resume=run.path)
    assert [line["round"] for line in run.metrics()] == [1, 2, 3, 4]
    assert {row["site"] for row in participation(run.path)} == {"east", "south"}


def test_quafl_forgets_the_sites_pace_and_a_simulated_site_of_that_name_is_another():
    run = RunFolder(simulate(QUAFL | {"rounds": 6}, "results/run").folder)
    site = min(run.checkpoint()["strategy"]["paces"])
    umbel.provision("federation", address="localhost", sites=[site])
    assert withdraw(site)["runs"] == []
    run.set_status(sites="real")
    others = run.checkpoint()["strategy"]["paces"]
    del others[site]
    withdraw(site)
    assert run.checkpoint()["strategy"]["paces"] == others


@pytest.mark.slow
def test_nothing_public_tells_whether_a_secret_sample_held_the_site_and_the_ledger_stays():
    changes = {"privacy": None} | CLIENT_DP | {"clients.per_round": 1, "rounds": 3}
    run = submit(hospitals(), changes, out="results/run")
    drawn = participation(run.path / "coordinator-only")[0]["site"]
    umbel.provision("federation", sites=["never"])
    ledger = run.ledger_path.read_bytes()
    shutil.copytree("results", "original")
    seen = []
    for site in (drawn, "never"):
        shutil.rmtree("results")
        shutil.copytree("original", "results")
        assert listed(withdraw(site)) == {"run": "may have trained it"}
        seen.append({path: path.read_bytes().replace(site.encode(), b"") for path in run.path.glob("*.*")})
        assert (holders([site], run.path / "coordinator-only"), run.ledger_path.read_bytes()) == ([], ledger)
        run.roll_back(run.checkpoint())
    assert seen[0] == seen[1]


def test_a_run_of_one_site_loses_its_model_and_its_statistics_and_leaves_the_queue(monkeypatch):
    table = patients(100)
    service = Service(monkeypatch, provision({"north": table}, CLEAR))
    run = service.hospitals.submit(study({"clients.count": 1, "rounds": 1}), "results/run")
    secrets = [
        str(table.chol.mean())[:6],
        str(run.metrics()[0]["train_loss"]),
        scores_of(run.site_results(), "north")[0],
    ]
    assert all(holders([text], "results") for text in secrets)
    service.folder.queue.add(run.path, "", own_ledger=False)
    assert listed(withdraw(search=[])) == {"run": "trained it alone"}
    assert (holders(secrets, "results"), list(run.path.rglob("*.safetensors"))) == ([], [])
    assert (service.folder.queue.entries(), "Withdrawn" in umbel.report(run.path).read_text()) == ([], True)
    with raises("run-withdrawn"):
        run.checkpoint()


def test_a_run_of_the_release_is_found_by_search_with_the_runs_that_started_from_it():
    shutil.copytree(ROOT / "tests/fixtures/2c1c7ae/hospitals", "federation")
    run = RunFolder(Path("federation/run"))
    secrets = scores_of(run.site_results(), "north")
    shutil.copy(run.model_path, "copied.safetensors")
    starts = {"child": run.path, "grandchild": Path("results/child").resolve(), "copy": Path("copied.safetensors")}
    for name, start in starts.items():
        RunFolder.create(Path("results", name), run.config().model_copy(update={"start_from": start.resolve()}))
        RunFolder(Path("results", name)).set_status()
    assert "run" not in listed(umbel.withdraw("north", coordinator=COORDINATOR))
    found = withdraw(search=["."])
    assert (listed(found)["run"], listed(found, "derived_runs", "id").keys()) == ("trained it", starts.keys())
    assert holders(secrets, "federation/run") == []
    run.roll_back(run.checkpoint())
    assert "withdrawn" in umbel.report(run.path).read_text()


def test_a_mistake_changes_nothing_and_a_damaged_run_is_named_without_holding_up_the_others():
    run = submit(hospitals(("north", "south")), {"privacy": None, "rounds": 1}, out="results/run")
    shutil.copytree(run.path, "results/damaged")
    Path("results/damaged/run.json").write_text("{")
    Path("results/old.html").write_text("<title>Statistics</title><td>north</td>")
    before = contents("results")
    for site in ("nroth", "", "../north", "*"):
        with raises("unknown-site"):
            withdraw(site)
    with raises("unsearchable"):
        withdraw(search=["nowhere"])
    assert (contents("results"), (COORDINATOR / "sites/north.pub").exists()) == (before, True)
    with exclusive(COORDINATOR / "state", ""), raises("still-serving"):
        withdraw()
    arguments = ["withdraw", "north", "--coordinator", str(COORDINATOR), "--search", "results", "--confirm"]
    result = CliRunner().invoke(app, arguments)
    assert (result.exception.code, "damaged" in str(result.exception)) == ("withdrawal-incomplete", True)
    assert ("old.html" in result.stdout, json.dumps(participation(run.path)).count("north")) == (True, 0)


def restored_copy():
    """Back up a coordinator that has served one run, and restore it to the folder `spare`."""
    run = submit(hospitals(("north", "south")), {"privacy": None, "rounds": 1}, out="results/run")
    record(COORDINATOR / "state", "start-service", COORDINATOR.resolve())
    record(COORDINATOR / "state", "submit", run.path)
    umbel.backup(COORDINATOR, "backup.zip", runs=["results"])
    umbel.restore("backup.zip", "spare", sites=["north", "south"])


def test_a_rehearsal_at_a_restored_copy_deletes_nothing_of_the_coordinator_in_use():
    restored_copy()
    before = contents("results")
    with exclusive(COORDINATOR / "state", ""), raises("coordinator-is-a-copy"):
        umbel.withdraw("north", coordinator="spare", confirm=True)
    assert contents("results") == before
    assert umbel.withdraw("north", coordinator="spare", confirm=True)["failed"] == []  # once it has been stopped


def test_restored_runs_are_found_after_the_restored_folder_has_taken_the_old_ones_place():
    restored_copy()
    shutil.rmtree(COORDINATOR)
    Path("spare").rename(COORDINATOR)
    withdraw(search=[])
    assert {row["site"] for row in participation(COORDINATOR / "runs/run")} == {"south"}


@pytest.mark.parametrize("text", ["north-2 left", "north.b: 1", "northern", "up-north", "Started runs/north/seed=0"])
def test_another_name_is_not_taken_for_the_sites(text):
    assert WithdrawnSite("north").without_lines(f"{text}\nat north.\n\x1b[0mnorth: 1\n") == f"{text}\n"
