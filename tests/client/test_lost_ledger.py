"""A site's count never starts again from zero without a word."""

import json
import shutil
from pathlib import Path

import pytest

import umbel
from tests.support.errors import logged, raises
from tests.support.hospitals import STRICT, Server, edit, write_hospital
from umbel.common.wire.frames import Status
from umbel.deployment.check import check_site
from umbel.privacy.ledger import Void

STATE = Path("north/state")


def released_twice(policy=STRICT):
    """The site's file and its server. `backup` is the state folder between the two releases."""
    file = write_hospital("north", policy)
    server = Server(file)
    server.join(), server.train(1)
    shutil.copytree(STATE, "backup")
    assert server.train(2).status is Status.OK
    return file, server


def remove(*patterns):
    for path in (path for pattern in patterns for path in Path("north").glob(pattern)):
        path.unlink()


def checked_policy(file):
    return next(finding for subject, finding in check_site(file) if subject == "policy")


LOSSES = {
    "ledger": lambda _: remove("state/ledger.*"),
    "ledger-and-witness": lambda _: remove("state/ledger.*", "site.witness"),
    "state": lambda _: shutil.rmtree(STATE),
    "older-copy": lambda _: (shutil.rmtree(STATE), shutil.copytree("backup", STATE)),
    "other-state-path": lambda file: edit(file, {"state_path": "elsewhere"}),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_site_with_a_budget_releases_nothing_after_a_loss(loss):
    file, _ = released_twice()
    LOSSES[loss](file)
    assert Server(file).join().status is Status.REFUSED
    with raises("ledger-lost", kind=umbel.UsageError):
        checked_policy(file)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_site_without_one_goes_on_with_a_warning_and_a_void_total(loss, caplog):
    file, _ = released_twice({})
    LOSSES[loss](file)
    server = Server(file, run="1" * 16)
    assert (server.join().status, server.train().status) == (Status.OK, Status.OK)
    assert logged(caplog, "ledger-lost")
    edit(file, {"policy": STRICT})
    assert Void.explain(Void.LOST) in checked_policy(file)


@pytest.mark.parametrize("policy", [STRICT, {}], ids=["budget", "none"])
def test_a_running_site_remembers_its_ledger_through_an_edit_of_its_file(policy):
    file, server = released_twice(policy)
    shutil.rmtree(STATE)
    remove("site.witness")
    edit(file, {"device": "cpu"})
    server.join()
    assert server.train(3).status is not Status.OK


def test_a_site_moves_with_its_state():
    file, _ = released_twice()
    STATE.rename("north/elsewhere")
    edit(file, {"state_path": "elsewhere"})
    assert Server(file).train(3).status is Status.OK
    assert "holds 3 releases" in checked_policy(file)


def test_a_site_with_a_budget_needs_a_witness_that_it_can_write(caplog):
    file = write_hospital("north", witness_path="site.toml/witness")
    assert Server(file).join().status is Status.REFUSED
    assert logged(caplog, "witness-unwritable")


@pytest.mark.parametrize("changes", [{"privacy.unit": "none"}, {"privacy.seeded": True}], ids=["bare", "seeded"])
@pytest.mark.parametrize("upgraded", [False, True])
def test_an_update_without_secret_noise_voids_the_total(changes, upgraded):
    file = write_hospital("north", {})
    server = Server(file, changes)
    server.join()
    assert "void" not in checked_policy(file)
    server.train()
    if upgraded:  # the first release noted such an update only in sent.jsonl
        remove("state/ledger.*" if "privacy.unit" in changes else "none", "site.witness")
        sent = [json.loads(line) for line in (STATE / "sent.jsonl").read_text().splitlines()]
        older = [{key: value for key, value in line.items() if key != "voids"} for line in sent]
        (STATE / "sent.jsonl").write_text("".join(json.dumps(line) + "\n" for line in older))
    else:
        remove("state/sent.jsonl")
    assert Void.explain(Void.BARE) in checked_policy(file)


def test_a_budget_that_an_edit_adds_needs_the_witness_too():
    file = write_hospital("north", {}, witness_path="site.toml/witness")
    server = Server(file)
    assert (server.join().status, server.train(1).status) == (Status.OK, Status.OK)
    edit(file, {"policy": STRICT})
    assert [server.train(number).status for number in (2, 3)] == [Status.FAILED] * 2
