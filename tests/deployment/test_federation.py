"""Guards and faults, on one real federation. The tests run in order."""

import contextlib
import signal
import sqlite3
import time
from pathlib import Path

import pytest
import torch

import umbel
from tests.support.errors import raises
from tests.support.federation import GATED, Cable, Federation
from tests.support.runs import LATTICE, PROVIDER_DP, ROOT, cli, lines, participation, simulate, wait_for, weights
from umbel.deployment.certificates import write_authority, write_node_key
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.processes import free_ports
from umbel.deployment.provisioning import template
from umbel.privacy.ledger import Ledger
from umbel.server.folder import RunFolder
from umbel.transport.flower.fleet import installed_transport

pytestmark = pytest.mark.slow

# The quorum makes every round need both sites, so a run that ends must equal its simulation.
PRIVATE = {**PROVIDER_DP, "privacy.seeded": True, "uplink.codec": "topk", "uplink.fraction": 0.3, "strategy.quorum": 2}


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    federation = Federation(tmp_path_factory.mktemp("federation"))
    federation.cable = Cable(federation.port)
    federation.edit("site-1", {"connection.address": f"127.0.0.1:{federation.cable.port}"})
    with federation.children:
        federation.serve()
        federation.start_sites("site-0", "site-1")
        yield federation


def assert_equals_simulation(out, changes):
    torch.testing.assert_close(weights(out), weights(simulate(GATED | changes).folder), atol=1e-4, rtol=0)
    assert [line["round"] for line in lines(out / "metrics.jsonl")] == list(range(1, changes["rounds"] + 1))


def events(out, kind):
    return {event["site"]: event["detail"] for event in lines(out / "events.jsonl") if event["kind"] == kind}


def test_only_the_fleet_port_speaks_to_sites_and_control_stays_on_loopback(federation):
    (link,) = federation.tree("serve", "flower-superlink")
    listening = {
        (c.laddr.ip.removeprefix("::ffff:"), c.laddr.port) for c in link.net_connections() if c.status == "LISTEN"
    }
    assert listening == {("127.0.0.1", federation.port), ("127.0.0.1", federation.control_port)}
    assert "site-0  online" in cli("status", federation.coordinator).stdout


def test_a_running_site_passes_its_check_and_a_stale_copy_of_the_task_is_named(federation, tmp_path):
    source = "from tests.support.tasks import Blobs\nclass Mine(Blobs): pass\n"
    (tmp_path / "own_task.py").write_text(source + "# newer\n")
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    try:
        for name, ending in (("site-0", "# newer\r\n"), ("site-1", "")):  # while they run
            (federation.folder(name) / "code/own_task.py").write_text(source + ending)
            federation.edit(name, {"allow.tasks": ["own_task:Mine"]})
        federation.submit(
            {"task.name": "own_task:Mine", "import_path": str(tmp_path), "rounds": 1}, out := tmp_path / "run"
        )
        federation.ends_with(0)
    finally:
        for name in ("site-0", "site-1"):
            federation.edit(name, {"allow.tasks": [GATED["task.name"]]})
    assert list(events(out, "differs")) == ["site-1"]
    checked = cli("site", "--check", federation.folder("site-0"))
    assert (checked.returncode, "1 of them without noise" in checked.stderr) == (0, True)
    assert "sent an update without noise" in federation.log("site-0").read_text()


def test_an_unknown_key_a_revoked_key_a_wrong_ca_and_plain_text_are_kept_out(federation):
    names = ["unknown", "revoked", "wrong-ca", "plain"]
    for name in names:
        federation.add(name)
    wait_for(lambda: set(names) <= set(federation.states()))
    for name in names:  # each gets in until it is spoiled
        umbel.site(federation.folder(name), check=True)
    write_node_key(federation.folder("unknown") / "site.key", Path("unregistered.pub"))
    umbel.provision(federation.root, revoke=["revoked"])
    write_authority(federation.folder("wrong-ca") / "ca.pem", Path("other-ca.key"))
    wait_for(lambda: federation.states()["revoked"] == "revoked")

    def contacts():
        return [site for site in umbel.status(federation.coordinator)["sites"] if site["name"] in names]

    before = contacts()
    codes = ["key-not-admitted", "site-revoked", "wrong-ca", "coordinator-unreachable"]
    for name, code, port in zip(names, codes, free_ports(4), strict=True):
        with raises(code, kind=umbel.UsageError):
            umbel.site(folder := federation.folder(name), check=True, insecure=name == "plain")
        keys = ["--root-certificates", folder / "ca.pem", "--auth-supernode-private-key", folder / "site.key"]
        node = ["flower-supernode", "--superlink", f"127.0.0.1:{federation.port}", "--isolation", "process"]
        arguments = [*node, "--port", port, "--max-retries", 1, *(["--insecure"] if name == "plain" else keys)]
        federation.start(name, *arguments, program=[], environment={"FLWR_HOME": Path("flwr").resolve()})
    plain = "failed to connect" if installed_transport() == "grpc" else "Failed to initialize the connection"
    causes = ["Failed to activate", "Failed to activate", "CERTIFICATE_VERIFY_FAILED", plain]
    for name, cause in zip(names, causes, strict=True):
        assert federation.processes[name].wait(120) != 0
        assert cause in federation.log(name).read_text()
    assert contacts() == before


INTRUDER = """
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    replies = grid.send_and_receive([Message(RecordDict(), node, "train") for node in grid.get_node_ids()])
    Path(context.run_config["out"]).write_text("\\n".join(reply.error.reason for reply in replies))
"""


def test_a_fab_with_other_code_leaves_no_trace_at_a_site(federation, tmp_path):
    project = (
        template("app.toml").replace("umbel.server.app", "other_server").replace("umbel.client.app", "other_client")
    )
    files = {
        "pyproject.toml": project,
        "other_server.py": INTRUDER,
        "other_client.py": f"open({str(tmp_path / 'trace')!r}, 'w')",
    }
    control = CoordinatorFolder(federation.coordinator).control()
    run = control.start({name: text.encode() for name, text in files.items()}, {"out": str(tmp_path / "replies")})
    wait_for(lambda: control.runs(run)[0].finished)
    assert (tmp_path / "replies").read_text().count("no message that an Umbel site answers") == 2
    assert not (tmp_path / "trace").exists()
    (node,) = federation.tree("site-0", "flower-supernode")
    assert not [
        path
        for home in (node.environ()["FLWR_HOME"], federation.folder("site-0"))
        for path in Path(home).rglob("other_*")
    ]


def test_a_run_that_names_another_module_is_refused_by_every_site(federation, tmp_path):
    federation.submit({"task.name": "tests.support.tasks:Tokens"}, tmp_path / "run")
    federation.ends_with(1)
    assert {site: "allow.tasks" in why for site, why in events(tmp_path / "run", "refused").items()} == {
        "site-0": True,
        "site-1": True,
    }


def test_a_run_that_names_its_sites_sends_nothing_to_the_others(federation, tmp_path):
    changes = {"clients.sites": ["site-1"], "rounds": 2}
    before = lines(federation.folder("site-0") / "state/sent.jsonl")
    federation.submit(changes, out := tmp_path / "run")
    federation.ends_with(0)
    assert {row["site"] for row in participation(out)} == {"site-1"}
    assert lines(federation.folder("site-0") / "state/sent.jsonl") == before
    assert_equals_simulation(out, changes)


@pytest.mark.long
def test_a_site_with_another_model_is_told_so_and_the_run_starts_once_it_is_mended(federation, tmp_path):
    (marker := federation.folder("site-1") / "data" / "other-model").touch()
    synthetic = {"uplink.codec": "3sfc", "uplink.steps": 2, "downlink.codec": "lowrank", "rounds": 2}
    federation.submit(
        synthetic | {"evaluate.central": False, "evaluate.sites": True, "clients.holdout": 0.3}, tmp_path / "run"
    )
    try:
        federation.ends_with(1)
    finally:
        marker.unlink()
    assert "another model" in events(tmp_path / "run", "refused")["site-1"]
    wait_for(lambda: "another model" in federation.log("site-1").read_text())
    assert not lines(tmp_path / "run/metrics.jsonl")
    federation.edit("site-1", {"device": "auto"})  # after any edit of its file, a site builds its model anew
    federation.resume(tmp_path / "run")
    federation.ends_with(0)
    federation.edit("site-1", {"device": "cpu"})
    scored = [(line["clients"], "site_test_loss" in line) for line in lines(tmp_path / "run/metrics.jsonl")]
    assert scored == [(2, True)] * 2


@pytest.mark.parametrize(
    "strategy",
    [
        {"strategy.name": "fedbuff", "clients.per_round": 1},
        {"strategy.name": "quafl", "strategy.interval": 1, **LATTICE},
    ],
    ids=["fedbuff", "quafl"],
)
def test_asynchronous_training_learns_without_waiting_for_a_site_ten_times_slower(federation, tmp_path, strategy):
    pauses = {federation.folder(f"site-{n}") / "data" / "pause": pause for n, pause in enumerate([0.1, 1.0])}
    for path, pause in pauses.items():
        path.write_text(str(pause))
    federation.submit(strategy | {"rounds": 1000, "time_limit": 35, "train.steps": 15}, out := tmp_path / "run")
    federation.ends_with(0)
    for path in pauses:
        path.unlink()
    metrics, used = lines(out / "metrics.jsonl"), participation(out)
    assert metrics[-1]["test_accuracy"] > 0.85
    assert "virtual time" not in federation.log("submit").read_text()
    assert len(metrics) >= 5  # at 15 s a round, waiting for the slow site would allow three
    fast, slow = (sum(int(row["local_steps"]) for row in used if row["site"] == f"site-{n}") for n in range(2))
    assert 0 < slow < fast


def test_sites_adapt_and_keep_their_models(federation, tmp_path):
    changes, out = {"clients.holdout": 0.4, "rounds": 1, "adapt.alone_epochs": 3}, tmp_path / "run"
    federation.submit(changes, out)
    federation.ends_with(0)
    assert cli("adapt", out, "--coordinator", federation.coordinator).returncode == 0
    simulated = simulate(GATED | changes).folder
    umbel.adapt(simulated)
    assert (out / "adaptation.csv").read_text() == (simulated / "adaptation.csv").read_text()
    assert not list(out.rglob("adapted"))
    (kept,) = federation.folder("site-1").glob("state/adapted/*/site-1")
    assert umbel.evaluate(kept) == pytest.approx(umbel.evaluate(simulated, site="site-1"), abs=1e-4)


def test_a_run_outlasts_a_cut_link_and_sigkill_of_the_serverapp_and_of_a_site(federation, tmp_path):
    changes, out = PRIVATE | {"rounds": 7}, tmp_path / "run"
    charges = {name: Ledger(federation.folder(name) / f"state/ledger-{name}.jsonl") for name in ("site-0", "site-1")}

    def in_mid_round():
        """Let one more round finish, and stop in the next with site-1 still training."""
        done = len(lines(out / "metrics.jsonl"))
        wait_for(lambda: len(lines(out / "metrics.jsonl")) > done, 300)
        federation.hold("site-1")
        return lines(out / "metrics.jsonl")

    federation.submit(changes, out)
    in_mid_round()
    federation.cable.cut()
    federation.release("site-1")
    time.sleep(8)
    federation.cable.connected = True

    finished = in_mid_round()
    federation.kill("serve", "flwr-serverapp")
    federation.release("site-1")

    assert in_mid_round()[: len(finished)] == finished
    federation.kill("site-1")  # the SuperNode too, as in a power cut
    federation.release("site-1")
    federation.start("site-1", "site", federation.folder("site-1"))
    federation.ends_with(0)
    assert "The ServerApp was stopped. The run goes on in 2 s" in federation.log("submit").read_text()
    assert lines(out / "metrics.jsonl")[: len(finished)] == finished
    assert_equals_simulation(out, changes)
    assert [Ledger(ledger.path).spent().total() for ledger in charges.values()] == [7, 7]


@pytest.mark.long
def test_a_stalled_site_costs_only_the_deadline_and_one_that_was_away_joins_again(federation, tmp_path):
    out = tmp_path / "run"
    changes = {"rounds": 1000, "strategy.deadline": 10, "strategy.join_timeout": 60, "downlink.codec": "sign"}
    submit = federation.submit(changes, out)
    assert wait_for(lambda: lines(out / "metrics.jsonl"))[0]["clients"] == 2
    federation.children.stop(federation.processes["site-1"])
    wait_for(lambda: lines(out / "metrics.jsonl")[-1]["clients"] == 1)
    federation.start_sites("site-1")
    back = wait_for(lambda: (last := lines(out / "metrics.jsonl")[-1])["clients"] == 2 and last["round"])
    federation.hold("site-1")
    stalled = wait_for(lambda: [line for line in lines(out / "metrics.jsonl")[back:] if line["set_aside"]])[0]
    federation.release("site-1")
    assert (stalled["clients"], "in time" in events(out, "set aside")["site-1"]) == (1, True)
    wait_for(lambda: any(line["clients"] == 2 for line in lines(out / "metrics.jsonl")[stalled["round"] :]))
    submit.send_signal(signal.SIGINT)
    federation.ends_with(130)
    assert umbel.status(federation.coordinator)["runs"][-1]["state"] == "interrupted"


@pytest.mark.long
def test_a_site_answers_again_after_its_run_was_stopped_in_the_middle_of_a_download(federation, tmp_path):
    changes = {"rounds": 1000, "task.width": 20_000, "strategy.quorum": 2, "strategy.join_timeout": 40}
    submit = federation.submit(changes, out := tmp_path / "run")
    wait_for(lambda: lines(out / "metrics.jsonl"))
    federation.cable.jamming = "down"
    wait_for(lambda: federation.cable.jammed)
    submit.send_signal(signal.SIGINT)
    federation.ends_with(130)
    federation.cable.jamming = None
    wait_for(lambda: not RunFolder(out).in_use())
    assert umbel.status(federation.coordinator)["runs"][-1]["state"] == "interrupted"
    rounds = len(lines(out / "metrics.jsonl")) + 2
    federation.resume(out, "--set", f"rounds={rounds}")
    federation.ends_with(0)
    assert_equals_simulation(out, changes | {"rounds": rounds})


@pytest.mark.long
def test_a_run_outlasts_a_slow_write_to_the_superlinks_database(federation, tmp_path):
    changes = {"rounds": 4, "strategy.quorum": 2}
    federation.submit(changes, out := tmp_path / "run")
    federation.hold("site-1")
    with contextlib.closing(sqlite3.connect(federation.coordinator / "state/superlink.db", timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        federation.release("site-1")
        time.sleep(33)  # Flower's database gives up after 5 s, and its HTTP clients after 30 s
    federation.ends_with(0)
    assert_equals_simulation(out, changes)


def test_a_site_cannot_answer_as_another(federation, tmp_path):
    federation.children.stop(federation.processes["site-0"], federation.processes["site-1"])
    federation.edit("site-1", {"name": "site-0"})
    federation.start_sites("site-1")
    federation.submit({"clients.count": 1}, tmp_path / "run")
    federation.ends_with(1)
    assert "its key is registered as 'site-1'" in events(tmp_path / "run", "refused")["site-1"]


@pytest.mark.long
def test_restarts_have_a_limit(federation, tmp_path):
    federation.children.stop(federation.processes["serve"])
    with (federation.coordinator / "coordinator.toml").open("a") as file:
        file.write("restarts = 1\n")
    federation.serve()
    federation.submit({"clients.count": 3}, out := tmp_path / "run")  # which waits for sites that never come
    for _ in range(2):
        wait_for(lambda: (out / "run.json").exists() and RunFolder(out).status().get("state") == "running")
        federation.kill("serve", "flwr-serverapp")
        wait_for(lambda: RunFolder(out).status()["state"] != "running")
    federation.ends_with(1)
    assert "restarted 1 time(s) in vain" in federation.log("submit").read_text()
    assert umbel.status(federation.coordinator)["runs"][-1]["state"] == "failed"
