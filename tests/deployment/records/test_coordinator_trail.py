"""What a coordinator's audit trail records, and what stops a run."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import umbel
from tests.support.errors import logged, raises
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, patients, provision, study
from tests.support.queued import COORDINATOR, Service
from umbel.cli.main import app
from umbel.common.errors import Terminated
from umbel.deployment.certificates import write_node_key
from umbel.deployment.records.outside_runs import OutsideRuns
from umbel.deployment.records.site_keys import KeyWatch
from umbel.deployment.submission import submit_run
from umbel.experiment import load_experiment
from umbel.server.folder import RunFolder
from umbel.transport.flower.control import FlowerRun

TRAIL = COORDINATOR / "state/audit.jsonl"


@pytest.fixture
def service(monkeypatch):
    return Service(monkeypatch, provision({"north": patients(60)}, CHOSEN | IN_THE_CLEAR))


@pytest.fixture
def run():
    return RunFolder.create(Path("run"), load_experiment("digits").config)


def trail(*details):
    found = umbel.audit(COORDINATOR)
    assert found["intact"]
    return [
        (line["action"], Path(line["object"]).name, *map(line["details"].get, details)) for line in found["entries"]
    ]


@pytest.mark.slow
def test_each_job_is_recorded_from_its_submission_to_its_end_and_the_first_time_stays(service):
    experiment = study({"clients.count": 1, "rounds": 1})
    umbel.submit(experiment, coordinator=COORDINATOR, out="run")
    (before,) = (run for run in umbel.status(COORDINATOR)["runs"] if run["folder"].endswith("/run"))
    umbel.submit(coordinator=COORDINATOR, resume="run", overrides={"rounds": 2})
    umbel.evaluate("run", sites=True, coordinator=COORDINATOR)
    assert umbel.status(COORDINATOR)["runs"][-1]["submitted"] == before["submitted"] != ""
    lines = [(action, job, state) for action, _, job, state in trail("job", "state")[1:]]
    assert lines == [
        line
        for asked, job in (("stats", "stats"), ("train", "train"), ("resume", "train"), ("evaluate", "evaluate"))
        for line in (("submit", asked, None), ("start-run", job, None), ("end-run", job, "finished"))
    ]


@pytest.mark.parametrize("error", [BrokenPipeError(), SystemExit(1), ZeroDivisionError(), Terminated()])
def test_a_run_stays_queued_when_its_follower_fails_until_it_is_stopped(service, run, error, caplog):
    def fail():
        raise error

    service.before_step = fail
    with pytest.raises(type(error)):
        submit_run(service.folder, run)
    assert (len(service.folder.queue.entries()), run.interrupt_noted()) == (1, False)
    assert "umbel stop" in logged(caplog, "run-goes-on")[0]
    umbel.stop("run", coordinator=COORDINATOR)
    assert (service.folder.queue.entries(), trail("by")[-1]) == ([], ("stop", "run", "umbel stop"))
    with raises("not-running"):
        umbel.stop("run", coordinator=COORDINATOR)


def test_ctrl_c_stops_a_run_even_if_the_trail_is_unwritable_and_no_other_is_submitted(service, run, caplog):
    def interrupt():
        TRAIL.unlink()
        TRAIL.mkdir()
        raise KeyboardInterrupt

    service.before_step = interrupt
    with pytest.raises(KeyboardInterrupt):
        submit_run(service.folder, run)
    assert (len(logged(caplog, "trail-unwritable")), run.interrupt_noted()) == (1, True)
    with raises("trail-unwritable"):
        submit_run(service.folder, run)
    with raises("trail-unwritable"):
        umbel.provision("federation", sites=["south"])
    assert (service.folder.queue.entries(), (COORDINATOR / "sites/south.pub").exists()) == ([], False)


def test_a_follower_learns_that_its_run_was_stopped_from_elsewhere(service, run):
    service.before_step = lambda: umbel.stop(run.path, coordinator=COORDINATOR)
    with raises("run-stopped"):
        submit_run(service.folder, run)


def test_sites_are_recorded_whether_a_command_or_a_copied_file_has_changed_them(service):
    keys = COORDINATOR / "sites"
    umbel.provision("federation", sites=["south", "north"], revoke=["north"])
    write_node_key(Path("west.key"), Path("west.pub"))
    shutil.copy("west.pub", keys)
    (keys / "south.pub").unlink()
    write_node_key(Path("north.key"), keys / "north.pub")
    (keys / "broken.pub").write_text("no key")
    for _ in range(2):
        KeyWatch(service.folder).notice()
    umbel.provision("federation", revoke=["west"])
    assert trail("noticed") == [
        ("add-site", "north", None),
        ("rekey-site", "north", None),
        ("add-site", "south", None),
        ("revoke-site", "south", True),
        ("rekey-site", "north", True),
        ("add-site", "west", True),
        ("revoke-site", "west", None),
    ]


def test_a_site_whose_key_file_is_empty_is_still_admitted_and_so_is_not_recorded_as_revoked(service):
    watch = KeyWatch(service.folder)
    (COORDINATOR / "sites/north.pub").write_text("")
    watch.notice()
    assert trail() == [("add-site", "north")]
    (COORDINATOR / "sites/north.pub").unlink()
    watch.notice()
    assert trail()[1:] == [("revoke-site", "north")]


def test_a_start_that_the_superlink_keeps_refusing_does_not_fill_the_trail(service, run):
    def refuse(*_):
        raise umbel.RunError(code="refused")

    service.start = refuse
    run.set_status()
    service.folder.queue.add(run.path, "", own_ledger=False)
    for _ in range(3):
        with raises("refused"):
            service.step()
    assert trail()[1:] == [("start-run", "run")]


def test_a_run_that_did_not_pass_the_queue_is_recorded_once(service):
    service.flower_runs = [FlowerRun(1, "/old", "", True, "completed")]
    watch = OutsideRuns(service.folder.state, service, {2})
    service.flower_runs += [FlowerRun(2, "/own", "", False, ""), FlowerRun(3, "/other", "", False, "")]
    for _ in range(3):
        watch.notice()
        service.flower_runs[-1] = replace(service.flower_runs[-1], finished=True, outcome="failed")
    assert trail("state")[1:] == [("outside-run", "other", None), ("end-run", "other", "failed")]


def test_the_command_fails_on_an_edit_and_a_noted_hash_shows_a_lost_end(service):
    umbel.provision("federation", sites=["south"])
    head = json.loads(CliRunner().invoke(app, ["audit", str(COORDINATOR), "--json"]).stdout)["head"]
    assert umbel.audit(COORDINATOR, expect=head)["intact"]
    first, _ = TRAIL.read_text().splitlines(keepends=True)
    TRAIL.write_text(first)
    assert (umbel.audit(COORDINATOR)["intact"], umbel.audit(COORDINATOR, expect=head)["intact"]) == (True, False)
    TRAIL.write_text(first.replace("north", "\\u001b[2J"))
    result = CliRunner().invoke(app, ["audit", str(COORDINATOR)])
    assert (result.exception.code, "\x1b" in result.stdout, "add-site" in result.stdout) == (
        "trail-broken",
        False,
        True,
    )
    with raises("no-settings-file"):
        umbel.audit(".")
    with raises("bad-arguments"):
        umbel.audit(COORDINATOR, sent=True)
