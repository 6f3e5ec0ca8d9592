"""The trail, stopping and withdrawal, with the real commands and a real SuperLink."""

import contextlib
import signal
import sqlite3
import subprocess

import pytest

import umbel
from tests.support.federation import GATED, Federation
from tests.support.runs import UMBEL, cli, lines, participation, wait_for
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.provisioning import template

pytestmark = pytest.mark.slow


def actions(folder):
    found = umbel.audit(folder)
    assert found["intact"]
    return [line["action"] for line in found["entries"]]


def holders(value, folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and value in path.read_bytes()]


def test_a_closed_pipe_stops_no_run_and_the_superlink_forgets_a_withdrawn_site(tmp_path):
    federation = Federation(tmp_path / "federation", ("north", "south"))
    coordinator = CoordinatorFolder(federation.coordinator)
    command = [*UMBEL, "submit", "digits", "--coordinator", coordinator.path, "--out", tmp_path / "run"]
    with federation.children, contextlib.closing(coordinator.control()) as control:
        federation.serve()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as submit:
            try:
                wait_for(lambda: "start-run" in actions(coordinator.path))
                control.start({"pyproject.toml": template("app.toml").encode()}, {"out": str(tmp_path / "outside")})
                (coordinator.path / "sites/south.pub").unlink()
                wait_for(lambda: {"outside-run", "revoke-site"} <= set(actions(coordinator.path)))
                submit.stdout.close()
                federation.children.stop(federation.processes["serve"])  # of which `submit` has to tell
                assert submit.wait(60) == 1
            finally:
                submit.kill()
    assert len(coordinator.queue.entries()) == 1
    umbel.stop(tmp_path / "run", coordinator=coordinator.path)
    assert (coordinator.queue.entries(), actions(coordinator.path)[-2:]) == ([], ["stop-service", "stop"])

    with contextlib.closing(sqlite3.connect(coordinator.state / "superlink.db")) as database, database:
        database.execute("INSERT INTO objects VALUES ('a', ?, 1, 1)", [b"planted" * 2000])
        database.execute("INSERT INTO task_logs SELECT 0, task_id, 'north: planted\nsouth: kept\n' FROM task")
    (coordinator.state / "superlink.db-objects/a").write_text("planted")
    (coordinator.state / "superlink.log.1").write_text("north: planted\nsouth: kept\n")
    (coordinator.state / "survey-left").mkdir()
    (coordinator.state / "survey-left/survey.json").write_text("planted")
    assert umbel.withdraw("north", coordinator=coordinator.path, confirm=True)["failed"] == []
    assert holders(b"planted", coordinator.path) == []
    assert sorted(holders(b"south: kept", coordinator.path)) == ["superlink.db", "superlink.log.1"]


@pytest.mark.long
def test_a_site_leaves_in_mid_run_and_is_withdrawn_and_the_run_goes_on_without_it(tmp_path):
    federation = Federation(tmp_path / "federation")
    leaving = federation.folder("site-1")
    out = tmp_path / "run"
    with federation.children:
        federation.serve()
        federation.start_sites("site-0", "site-1")
        submit = federation.submit(GATED | {"rounds": 1000, "strategy.join_timeout": 20}, out)
        wait_for(lambda: len(lines(out / "metrics.jsonl")) > 1)
        submit.send_signal(signal.SIGTERM)
        federation.ends_with(130)
        assert cli("site", "--leave", leaving).returncode == 0
        assert federation.processes["site-1"].wait(120) == 77
        federation.kill("serve")  # so that the SuperLink tidies nothing up
        federation.processes["serve"].wait()
        result = cli("withdraw", "site-1", "--coordinator", federation.coordinator, "--confirm")
        assert (result.returncode, str(out) in result.stdout) == (0, True), result.stderr
        assert holders(b"site-1", out) == ["run.json"]
        rounds = len(lines(out / "metrics.jsonl"))
        federation.serve()
        wait_for(lambda: len(lines(out / "metrics.jsonl")) > rounds, 400)
        assert federation.states()["site-1"] == "revoked"
        assert cli("stop", out, "--coordinator", federation.coordinator).returncode == 0
        wait_for(lambda: actions(federation.coordinator)[-2:] == ["stop", "end-run"])
    assert {row["site"] for row in participation(out)} == {"site-0"}
    assert actions(leaving) == ["settings", "start-service", "leave", "stop-service"]
