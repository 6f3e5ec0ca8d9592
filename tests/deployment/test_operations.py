"""A federation that is left to itself, and what its operators see. The tests run in order."""

import contextlib
import datetime
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import umbel
from tests.support.data import require
from tests.support.errors import raises
from tests.support.federation import GATED, Cable, Federation
from tests.support.runs import ROOT, blobs, cli, lines, same_bits, wait_for, weights
from umbel.deployment.processes import free_ports
from umbel.transport.flower.fleet import installed_transport

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    federation = Federation(tmp_path_factory.mktemp("federation"))
    federation.cable = Cable(federation.port)
    federation.edit("site-1", {"connection.address": f"127.0.0.1:{federation.cable.port}"})
    (federation.metrics_port,) = free_ports(1)
    with federation.children:
        federation.serve("--metrics", federation.metrics_port)
        federation.start_sites("site-0", "site-1")
        yield federation


def events(out, kind):
    return [event for event in lines(out / "events.jsonl") if event["kind"] == kind]


def run_status(federation, out):
    return next((run for run in umbel.status(federation.coordinator)["runs"] if run["folder"] == str(out)), {})


def scrape(federation):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = opener.open(f"http://127.0.0.1:{federation.metrics_port}/metrics").read().decode()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}


def stored(federation, table):
    with contextlib.closing(sqlite3.connect(federation.coordinator / "state/superlink.db", timeout=60)) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_runs_queue_a_slow_site_is_named_and_each_site_gets_the_model(federation, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    federation.submit({"rounds": 2}, first)
    federation.hold("site-1")
    waiting = federation.submit({"rounds": 1}, second, name="second")
    wait_for(lambda: run_status(federation, second).get("state") == "queued" or time.sleep(1))
    waiting.kill()  # as when its terminal is closed
    assert wait_for(lambda: run_status(federation, first)["waiting"] or time.sleep(1)) == "for site-1, after 30 s"
    found = scrape(federation)
    assert found["umbel_superlink_up",] == found["umbel_site_online", "site-1"] == 1
    assert found["umbel_run_state", str(second), "queued"] == 1
    assert abs(found["umbel_site_last_contact_seconds", "site-1"] - time.time()) < 60
    federation.release("site-1")
    federation.ends_with(0)
    wait_for(lambda: run_status(federation, second)["state"] == "finished" or time.sleep(1))
    found = json.loads(cli("status", federation.coordinator, "--json").stdout)
    assert [(run["state"], run["round"]) for run in found["runs"]] == [("finished", 2), ("finished", 1)]
    assert {site["version"] for site in found["sites"]} == {umbel.__version__}
    run = json.loads((first / "run.json").read_text())["id"]
    kept = federation.folder("site-1") / "state/models" / run
    assert same_bits(weights(kept), weights(first))
    assert f"The model of round 2, from the run {run}" in (kept / "model_card.md").read_text()
    assert umbel.evaluate(kept)["test_loss"] == pytest.approx(lines(first / "metrics.jsonl")[-1]["test_loss"])
    assert re.search(r"^\d{4}-\d\d-\d\dT[\d:+-]+ site-1 has connected", federation.log("serve").read_text(), re.M)


def test_a_callback_ends_a_real_run_as_finished(federation):
    def stop(line, _):
        raise umbel.StopEarly("enough")

    result = umbel.submit(blobs(GATED | {"rounds": 1000}), coordinator=federation.coordinator, on_round=stop)
    assert (len(result.metrics) < 20, result.stopped.endswith("enough.")) == (True, True)


def test_another_account_is_hung_up_on(federation):
    require(os.geteuid() == 0, "needs root")
    script = f"""
import os, socket, ssl, sys
context = ssl.create_default_context(cafile={str(federation.coordinator / "ca.pem")!r})
"127.0.0.1".encode("idna")
os.setuid(int(sys.argv[1]))
with context.wrap_socket(socket.create_connection(("127.0.0.1", {federation.control_port})), server_hostname="127.0.0.1") as s:
    s.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
    print(s.recv(4).decode())
"""  # noqa: E501
    answers = [
        subprocess.run([sys.executable, "-c", script, uid], capture_output=True).stdout for uid in ("0", "65534")
    ]
    assert [answer.strip() for answer in answers] == [b"HTTP", b""]


def test_a_site_joins_again_once_its_file_allows_it_and_its_operator_has_approved(federation, tmp_path):
    folder = federation.folder("site-1")
    submit = federation.submit({"rounds": 1000}, out := tmp_path / "run")
    wait_for(lambda: lines(out / "metrics.jsonl"))
    federation.edit("site-1", {"policy.unit": "client"})
    wait_for(lambda: lines(out / "metrics.jsonl")[-1]["clients"] == 1)
    federation.edit("site-1", {"policy.unit": "none", "policy.approval": True})
    wait_for(lambda: list(folder.glob("state/approvals/pending/*.json")))
    assert lines(out / "metrics.jsonl")[-1]["clients"] == 1
    (request,) = re.findall(r"--approve (\w+)", cli("site", "--pending", folder).stdout)
    assert cli("site", "--approve", request, folder).returncode == 0
    wait_for(lambda: lines(out / "metrics.jsonl")[-1]["clients"] == 2)
    submit.send_signal(signal.SIGINT)
    federation.ends_with(130)
    federation.edit("site-1", {"policy.approval": False})
    assert [event["site"] for event in events(out, "refused")] == ["site-1"]


def test_one_slow_upload_costs_only_that_site_and_leaves_nothing_in_the_database(federation, tmp_path):
    changes = {"rounds": 1000, "task.width": 20_000, "strategy.deadline": 10}
    submit = federation.submit(changes, out := tmp_path / "run")
    wait_for(lambda: lines(out / "metrics.jsonl"))
    federation.cable.jamming = "up"
    late = wait_for(lambda: [line for line in lines(out / "metrics.jsonl") if line["set_aside"]])[0]
    wait_for(lambda: len(lines(out / "metrics.jsonl")) >= late["round"] + 3)
    assert stored(federation, "message_ins") <= 4  # those of this round and the last
    federation.cable.jamming = None
    assert federation.cable.jammed
    assert min(line["clients"] for line in lines(out / "metrics.jsonl")) == 1
    assert {event["site"] for event in events(out, "set aside")} == {"site-1"}
    wait_for(lambda: lines(out / "metrics.jsonl")[-1]["clients"] == 2)
    submit.send_signal(signal.SIGINT)
    federation.ends_with(130)


def test_an_instruction_that_is_lost_on_the_way_is_sent_again(federation, tmp_path):
    changes = {"rounds": 4, "strategy.quorum": 2}
    federation.submit(changes, out := tmp_path / "run")
    federation.hold("site-1")
    (node,) = federation.tree("site-0", "flower-supernode")
    wait_for(lambda: "sent an update" in federation.log("site-0").read_text().splitlines()[-1])
    time.sleep(3)
    node.suspend()
    federation.release("site-1")
    wait_for(lambda: lines(out / "metrics.jsonl"))
    with contextlib.closing(sqlite3.connect(federation.coordinator / "state/superlink.db", timeout=60)) as database:

        def lose():  # as when the answer to a SuperNode's request is lost
            with database:
                unfetched = "delivered_at = '' AND message_type = 'train'"
                return database.execute(f"UPDATE message_ins SET delivered_at = 'x' WHERE {unfetched}").rowcount

        wait_for(lose)
    node.resume()
    federation.ends_with(0)
    assert [line["clients"] for line in lines(out / "metrics.jsonl")] == [2] * 4
    assert "restart" not in federation.log("submit").read_text()


def test_a_site_whose_process_hangs_costs_a_bounded_time_without_a_deadline(federation, tmp_path):
    federation.submit({"rounds": 4}, out := tmp_path / "run")
    wait_for(lambda: lines(out / "metrics.jsonl"))
    federation.processes["site-1"].send_signal(signal.SIGSTOP)
    try:
        federation.ends_with(0)
        wait_for(lambda: federation.states()["site-1"] == "offline" or time.sleep(1))
    finally:
        federation.processes["site-1"].send_signal(signal.SIGCONT)
    assert lines(out / "metrics.jsonl")[-1]["clients"] == 1
    assert "site-1 has left" in federation.log("serve").read_text()


def test_a_deleted_state_folder_gets_its_lock_and_its_sign_of_life_back(federation):
    nodes = federation.folder("site-0") / "state/nodes"
    shutil.rmtree(nodes)
    wait_for(lambda: list(nodes.glob("*/alive")))
    assert "Another `umbel site`" in cli("site", federation.folder("site-0")).stderr
    assert "Traceback" not in federation.log("site-0").read_text()


def test_a_fast_clock_is_told_from_a_bad_key(federation, monkeypatch):
    federation.add("early")
    wait_for(lambda: "early" in federation.states())
    ahead = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=1)
    signer = {"grpc": "client.grpc_rere_client.node_auth_client", "https": "supernode.node_auth_http"}
    monkeypatch.setattr(f"flwr.{signer[installed_transport()]}_interceptor.now", lambda: ahead)
    with raises("wrong-clock", kind=umbel.UsageError):
        umbel.site(federation.folder("early"), check=True)


@pytest.mark.long
def test_a_short_soak_loses_no_round_repeats_no_update_and_forgets_no_charge(federation, tmp_path):
    require(subprocess.run(["unshare", "-rm", "true"]).returncode == 0, "needs a mount namespace")
    federation.children.stop(*federation.processes.values())
    kinds = ["kill umbel serve", "kill the SuperLink", "kill the ServerApp", "fill a site's disk"]
    kinds += ["fill the coordinator's disk"]
    command = [sys.executable, "-m", "benchmarks.soak", tmp_path, "--faults", "5", "--seed", "1", "--kinds", *kinds]
    done = subprocess.run(["unshare", "-rm", *command], cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["faults"] == dict.fromkeys(kinds, 1)
    assert (found["logged"], found["unpaid"]) == (True, [0, 0, 0])
    assert min(found["updates"]) >= found["rounds"]
    assert found["distance"] < 1e-4
