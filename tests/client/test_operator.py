"""What a site's operator decides and gets: approvals, data sets, the last model, and pruning."""

import os
import re
import time
from pathlib import Path

import umbel
from tests.support.errors import logged, raises
from tests.support.hospitals import IMAGES, STRICT, Server, edit, usual_patients, write_hospital, write_patients
from tests.support.runs import lines
from umbel.client.site import Site
from umbel.common.failures import Failure
from umbel.common.wire.binary import sized
from umbel.common.wire.frames import Action, Instruction, Status
from umbel.privacy.ledger import Ledger

STATE = Path("north/state")


def send(server, action, body, **fields):
    return server.send(Instruction(action, server.instruction(1).plan, **fields), body)


def requests(file, capsys):
    umbel.site(file, pending=True)
    shown = capsys.readouterr().out
    return re.findall(r"--approve (\w+)", shown), shown


def test_nothing_is_read_or_sent_until_the_operator_has_approved_that_very_plan(capsys):
    file = write_hospital("north", {"unit": "provider", "epsilon": 50.0, "approval": True})
    Path("north/data").rename("away")
    server = Server(file)
    assert server.join().failure is Failure.AWAITS_APPROVAL
    assert server.train(1).status is not Status.OK
    Path("away").rename("north/data")
    (request,), shown = requests(file, capsys)
    weights = 16 * 4 + 4 + 4 * 2 + 2
    assert f"{weights} weights" in shown
    assert "privacy.noise_multiplier = 1.0" in shown
    assert shown.endswith(f"umbel site --approve {request} {file}\n")
    first = float(re.search(r"becomes ([\d.]+) after 1 round", shown)[1])
    with raises("not-pending", "../pending", kind=umbel.UsageError):
        umbel.site(file, approve="../pending")
    umbel.site(file, approve=request)
    assert (server.join().status, server.train(1).status) == (Status.OK, Status.OK)
    weaker = Server(file, {"privacy.noise_multiplier": 0.9}, run="1" * 16)
    assert weaker.join().failure is Failure.AWAITS_APPROVAL
    assert f"total epsilon of {first:.3g} becomes" in requests(file, capsys)[1]


def test_a_plan_that_the_policy_refuses_is_never_put_to_the_operator_and_requests_are_few(capsys):
    file = write_hospital("north", STRICT | {"approval": True})
    assert Server(file, {"privacy.unit": "none"}).join().status is Status.REFUSED
    assert requests(file, capsys)[0] == []
    for number in range(22):
        Server(file, {"seed": number}).join()
    assert len(list(STATE.glob("approvals/pending/*"))) == 20


def test_a_run_reads_the_data_set_that_it_names_and_all_of_them_share_one_ledger():
    file = write_hospital("north", {})
    write_patients("north/other", {"x": 5})
    edit(file, {"data.skin": {"task": "image", "path": "other", "providers": "folders", **IMAGES}})
    sizes = {}
    for number, name in enumerate([None, "skin"]):
        server = Server(file, {"site_data": name, "privacy.unit": "none"}, run=f"{number:016}")
        server.join()
        sizes[name] = server.train(1).examples
        private = Server(file, {"site_data": name}, run=f"{number + 5:016}")
        private.join()
        private.train(1)
    assert sizes == {None: sum(usual_patients("north").values()), "skin": 5}
    assert Ledger(STATE / "ledger.jsonl").spent().total() == 2
    assert "'lung'" in Server(file, {"site_data": "lung"}).join().reason


def test_a_site_that_refused_work_says_so_again_until_its_file_changes():
    file = write_hospital("north", STRICT | {"max_releases": 1})
    server = Server(file)
    plan = server.plan
    server.join()
    assert [server.train(number).status for number in (1, 2)] == [Status.OK, Status.REFUSED]
    assert "max_releases" in send(server, Action.REJOIN, plan).reason
    edit(file, {"policy.max_releases": 2})
    assert send(server, Action.REJOIN, plan).status is Status.OK
    assert server.train(2).status is Status.OK


def test_pruning_takes_only_ended_or_idle_runs_keeps_the_ledger_and_bars_a_replay(caplog):
    file = write_hospital("north")
    site = Site(file)
    runs = [f"{number:016}" for number in range(3)]
    ended, _, live = servers = [Server(site, run=run) for run in runs]
    for server in servers:
        server.join()
        server.train(1)
    assert send(ended, Action.DELIVER, sized(b"# Card") + b"weights").status is Status.OK
    for path in (STATE / "runs" / runs[1]).rglob("*"):
        os.utime(path, (time.time() - 9 * 86_400,) * 2)
    kept = {path: path.read_bytes() for path in [*STATE.glob("*.json*"), *STATE.glob("models/*/*")]}
    del kept[STATE / "audit.jsonl"]  # which records the pruning

    def left():
        umbel.site(file, prune=True)
        return sorted(path.name for path in STATE.glob("runs/*"))

    assert left() == [runs[1], runs[2]]
    edit(file, {"prune_after_days": 7})
    assert left() == [runs[2]]
    assert {path: path.read_bytes() for path in kept} == kept
    assert (STATE / "models" / runs[0] / "model_card.md").read_text() == "# Card"
    assert (ended.train(1).status, len(logged(caplog, "pruned"))) == (Status.REFUSED, 1)
    assert live.train(2).status is Status.OK
    assert Ledger(STATE / "ledger.jsonl").spent().total() == 4


def test_a_state_folder_that_cannot_be_written_is_named_once_and_no_update_leaves(caplog):
    file = write_hospital("north", {})
    server = Server(file)
    server.join()
    (STATE / "sent.jsonl").rename("sent.jsonl")
    (STATE / "sent.jsonl").mkdir()  # which even root can't append to
    assert {server.train(1).failure for _ in range(3)} == {Failure.STORAGE}
    assert (len(logged(caplog, "state-unwritable")), "Traceback" in caplog.text) == (1, False)
    (STATE / "sent.jsonl").rmdir()
    Path("sent.jsonl").rename(STATE / "sent.jsonl")
    assert server.train(1).status is Status.OK
    assert [line["action"] for line in lines(STATE / "sent.jsonl")] == ["join", "train"]
    assert Site(file).ledger().spent().total() == 1
