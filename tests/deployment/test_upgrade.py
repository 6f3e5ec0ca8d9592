"""An upgrade from the last release, whose own code starts the federation, with a private run unfinished."""

import signal
import subprocess
import tomllib
from pathlib import Path

import pytest
import tomli_w

import umbel
from benchmarks.released import RELEASE, check_out
from tests.support.backups import NO_PRIVACY, play, provisioned, queue_run
from tests.support.data import require
from tests.support.errors import raises
from tests.support.federation import Federation
from tests.support.hospitals import IMAGES, HospitalTransport, study, usual_patients, write_hospital, write_patients
from tests.support.manual import umbel_commands_under
from tests.support.runs import ROOT, cli, lines, participation, wait_for
from umbel.common.config.overrides import dotted
from umbel.deployment.processes import Children, free_ports
from umbel.server.folder import RunFolder
from umbel.transport.flower.fleet import installed_transport

NAMES = ("north", "south")
ROUNDS = 6
# The sites add noise, so all three ledgers count, and they carry a residual from round to round.
STUDY = study({"rounds": ROUNDS, "clients.count": 2, "uplink.codec": "topk", "strategy.quorum": 2})
MISMATCH = "install the same Umbel"


class Released(Federation):
    """A federation that the released Umbel has provisioned. `start_old` runs that release's commands."""

    def __init__(self, root, source):
        self.root, self.coordinator = root, root / "coordinator"
        self.children, self.processes = Children(), {}
        self._source = source
        port, control_port = free_ports(2)
        sites = [word for name in NAMES for word in ("--site", name)]
        assert self.start_old("provision", "provision", root, "--address", f"127.0.0.1:{port}", *sites).wait(200) == 0
        settings = self.coordinator / "coordinator.toml"
        settings.write_text(settings.read_text().replace("control_port = 9093", f"control_port = {control_port}"))
        for name in NAMES:
            write_patients(self.folder(name) / "data", usual_patients(name))
            task = {"path": "data", "providers": "folders", **IMAGES}
            self.edit(name, {"task": task, "device": "cpu", "policy.unit": "provider", "policy.epsilon": 50.0})

    def log(self, name):
        return self.root.parent / f"{name}.log"

    def start_old(self, name, *arguments):
        return self.start(name, *arguments, environment={"PYTHONPATH": self._source})

    def stop(self, name):
        """Stop a service as systemd does."""
        self.processes[name].terminate()
        assert self.processes[name].wait(60) == 0, self.log(name).read_text()

    def await_words(self, words, *names):
        wait_for(lambda: all(words in self.log(name).read_text() for name in names), 400)

    def ledgers(self):
        folders = [self.coordinator, *map(self.folder, NAMES)]
        return [(folder / "state/ledger.jsonl").read_bytes() for folder in folders]


@pytest.fixture
def released(tmp_path, monkeypatch):
    known = subprocess.run(["git", "-C", ROOT, "cat-file", "-e", RELEASE], capture_output=True)
    require(known.returncode == 0, "needs the git history")
    with monkeypatch.context() as patch:
        patch.chdir(ROOT)
        check_out(RELEASE, tmp_path / "released")
    federation = Released(tmp_path / "federation", tmp_path / "released")
    with federation.children:
        yield federation


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif(installed_transport() != "grpc", reason="the last release runs only on Flower 1.39")
def test_a_run_outlasts_an_upgrade_in_either_order(released, tmp_path):
    federation = released
    out = tmp_path / "runs/study"
    places = {"--coordinator": "--coordinator", "coordinator": federation.coordinator}
    Path("study.toml").write_text(tomli_w.dumps(STUDY))

    def rounds():
        return len(lines(out / "metrics.jsonl"))

    def mismatches(site):
        return [each for each in lines(out / "events.jsonl") if each["site"] == site and MISMATCH in each["detail"]]

    federation.start_old("serve", "serve", federation.coordinator)
    for name in NAMES:
        federation.start_old(name, "site", federation.folder(name))
    federation.await_words("Serving", "serve")
    submit = federation.start_old(
        "submit", "submit", "study.toml", "--coordinator", federation.coordinator, "--out", out
    )
    wait_for(lambda: rounds() >= 2 or submit.poll() is not None, 400)
    assert submit.poll() is None, federation.log("submit").read_text()
    submit.send_signal(signal.SIGHUP)  # its terminal is closed

    # A site goes first, against the manual's advice.
    federation.stop("north")
    federation.start("north", "site", federation.folder("north"))
    wait_for(lambda: mismatches("north"), 400)
    federation.await_words(MISMATCH, "north")
    with raises("other-version-serving", "0.1.0"):
        umbel.submit(coordinator=federation.coordinator, resume=out)
    federation.stop("serve")
    played = rounds()
    assert 2 <= played < ROUNDS
    settings = tomllib.loads((out / "config.toml").read_text())
    assert settings["format"] == 1
    metrics = (out / "metrics.jsonl").read_bytes()
    ledgers = federation.ledgers()
    (making,) = umbel_commands_under("upgrade.md", "3. Back up", places)
    assert (done := cli(*making)).returncode == 0, done.stderr
    assert str(out) in done.stdout

    # The coordinator goes before the other site.
    federation.serve()
    wait_for(lambda: mismatches("south"), 400)
    federation.await_words(MISMATCH, "south")
    assert (rounds(), federation.ledgers()) == (played, ledgers)
    federation.stop("south")
    federation.start("south", "site", federation.folder("south"))
    run = RunFolder.open(out)
    wait_for(lambda: run.status()["state"] == "finished", 400)
    (asking,) = umbel_commands_under("upgrade.md", "5. Start the coordinator", places)
    assert cli(*asking).stdout.count(umbel.__version__) == 2 + len(NAMES)

    assert (out / "metrics.jsonl").read_bytes().startswith(metrics)
    assert [(int(row["round"]), row["site"]) for row in participation(out)] == [
        (number, name) for number in range(1, ROUNDS + 1) for name in NAMES
    ]
    assert run.status()["umbel"] == {umbel.__version__: played + 1}
    after = federation.ledgers()
    assert all(map(bytes.startswith, after, ledgers))
    assert [ledger.count(b"\n") for ledger in after] == [2 * ROUNDS, ROUNDS, ROUNDS]
    now = dotted(run.config().table())
    assert {key: now.get(key) for key in dotted(settings) if key != "format"} | {"format": 1} == dotted(settings)
    assert (now["clients.split"], run.config().conventions) == ("by-seed", None)  # and not a new run's defaults
    for name in NAMES:
        assert len(list(federation.folder(name).glob("state/plans/*.json"))) == 1  # the plan has kept its bytes
        assert "lost its state" not in federation.log(name).read_text()
        assert (federation.folder(name) / "state/models" / run.status()["id"] / "model.safetensors").exists()


def test_a_run_that_has_begun_waits_for_a_site_that_is_still_to_be_upgraded(monkeypatch):
    class SouthIsUpgradedLate(HospitalTransport):
        """South answers in wire version 1, until it connects again after the coordinator's third look."""

        looks = 0

        def nodes(self):
            self.looks += 1
            north, south = super().nodes()
            return [north, south._replace(connected_at="later") if self.looks > 3 else south]

        def answered(self, message_id, reply):
            is_old = self.waiting[message_id].site == "south" and self.looks <= 3
            return super().answered(message_id, reply[:1] + b"\x01" + reply[2:] if is_old else reply)

    monkeypatch.setattr("umbel.server.sites.roster.POLL_SECONDS", 0)
    coordinator = provisioned()
    files = [write_hospital(name, {}) for name in NAMES]
    run = queue_run(coordinator, NO_PRIVACY | {"rounds": 1, "clients.count": 2})
    play(coordinator, run, files)
    run.write_config(run.config().model_copy(update={"rounds": 2}))
    play(coordinator, run, files, transport=SouthIsUpgradedLate)
    assert [line["clients"] for line in run.metrics()] == [2, 2]
    assert [event.site for event in run.events() if MISMATCH in event.detail] == ["south"]
