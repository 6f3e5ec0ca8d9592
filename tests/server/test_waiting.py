"""What a job under `umbel serve` tells of sites that await approval or are revoked, with real sites in this process."""

from pathlib import Path

import pytest

from tests.support.errors import logged, raises
from tests.support.hospitals import HospitalTransport, edit
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, provision, study
from umbel.common.errors import Outage
from umbel.common.storage.notices import Admissions, Notices
from umbel.common.wire.frames import Action, Instruction
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.overview import _waiting
from umbel.deployment.provisioning import template
from umbel.deployment.submission import _Follower
from umbel.experiment import load_experiment, read_experiment
from umbel.server.app import work
from umbel.server.evaluator import new_run
from umbel.server.sites.attendance import shut_out
from umbel.server.sites.exchange import REVOKED
from umbel.server.sites.watched import WatchedTransport
from umbel.server.statistics import survey_sites
from umbel.transport.base import Incoming

NOTICES = Notices(Path("state"))
PATIENT = {"strategy.join_timeout": 600}  # a test hangs if it waits for a revoked site


class Revoking(HospitalTransport):
    """Revokes the site south when it is sent the training of round `number`, and then answers as Flower does."""

    def __init__(self, files, number):
        super().__init__(files)
        self._number = number

    def nodes(self):
        return [node for node in super().nodes() if node.id not in NOTICES.admissions().revoked]

    def receive(self, ids):
        for key in ids:
            name, raw, *_ = self.waiting[key]
            instruction = Instruction.decode(raw)
            if (name, instruction.action, instruction.round) == ("south", Action.TRAIN, self._number):
                NOTICES.post_admissions(Admissions(frozenset(NAMES[:2]), {2: "south"}))
                yield Incoming(key, error="Flower reports: the node failed to report a heartbeat")
            else:
                yield from super().receive([key])


@pytest.fixture
def hospitals():
    return provision(changes=CHOSEN | IN_THE_CLEAR)


def watched(transport, folder=Path("survey")):
    return WatchedTransport(transport, NOTICES, folder)


def submitted(hospitals, changes):
    def survey(*arguments):
        return survey_sites(HospitalTransport(hospitals.files), *arguments)

    run, _ = new_run(load_experiment(study(changes), survey=survey), None)
    run.set_status(sites="real")
    return run


def test_each_kind_of_job_names_the_sites_whose_approval_is_awaited(hospitals, caplog):
    run = submitted(hospitals, {"strategy.join_timeout": 0.01})
    hospitals.work(run)
    for file in hospitals.files:
        edit(file, {"policy.approval": True})
    unbegun = read_experiment(study({"strategy.join_timeout": 0.01}), None).config
    with raises("no-statistics", "east, north, south", "umbel site --pending"):
        survey_sites(watched(HospitalTransport(hospitals.files)), unbegun, None, False)
    assert NOTICES.awaited(Path("survey")) == list(NAMES)

    Path("coordinator.toml").write_text(
        template("coordinator.toml", listen="127.0.0.1:9092", control_port=9093, transport="grpc")
    )
    follower = _Follower(run, "assess", None, CoordinatorFolder(Path()))
    transport = watched(HospitalTransport(hospitals.files), run.path)
    with raises("sites-missing", "east, north, south", "umbel site --pending"):
        work(transport, "assess", str(run.path), "", "")
    follower.catch_up()
    follower.catch_up()
    (told,) = logged(caplog, "approval-awaited")
    for text in (told, _waiting(run.path, 2, NOTICES)):
        assert ("east, north, south" in text, "--approve ID" in text) == (True, True)
    assert NOTICES.awaited(Path("survey")) == []

    hospitals.approve()
    work(transport, "assess", str(run.path), "", "")
    assert (NOTICES.awaited(run.path), _waiting(run.path, 2, NOTICES)) == ([], "")


def test_a_run_calls_a_revoked_site_revoked_and_never_waits_for_it(hospitals):
    run = submitted(hospitals, PATIENT | {"rounds": 3})
    transport = watched(Revoking(hospitals.files, 2), run.path)
    work(transport, "", str(run.path), "", "")
    assert [line["clients"] for line in run.metrics()] == [3, 2, 2]
    events = [(event.kind, event.detail) for event in run.events() if event.site == "south"]
    assert events == [("set aside", REVOKED), ("revoked", REVOKED)]
    work(transport, "assess", str(run.path), "", "")
    assert REVOKED in (run.path / "sites.json").read_text()
    with raises("site-revoked", "south", "clients.count"):
        survey_sites(transport, read_experiment(study(PATIENT), None).config, None, False)


def test_a_run_that_needs_a_revoked_site_fails_for_good(hospitals):
    run = submitted(hospitals, PATIENT | {"strategy.quorum": 3})
    transport = watched(Revoking(hospitals.files, 2), run.path)
    with raises("no-quorum", REVOKED, kind=Outage):
        work(transport, "", str(run.path), "", "")
    with raises("too-few-sites", "revoked south") as caught:
        work(transport, "", str(run.path), "", "")
    assert not isinstance(caught.value, Outage)  # which `umbel serve` would restart


@pytest.mark.parametrize(
    ("admitted", "changes", "places"),
    [
        (["east", "north"], {}, 1),
        (["east", "north", "south"], {}, 0),  # south has a new key
        (["east", "north", "west"], {}, 0),
        (["east", "north"], {"clients.count": 2}, 0),
        (["east", "north", "west"], {"clients.sites": ["east", "south"]}, 1),
        (["east"], {"clients.sites": ["east", "north"]}, 0),  # north may yet be admitted
    ],
)
def test_a_revocation_counts_only_where_no_other_site_can_take_the_place(admitted, changes, places):
    NOTICES.post_admissions(Admissions(frozenset(admitted), {7: "south"}))
    config = read_experiment(study(changes), None).config
    assert shut_out(watched(HospitalTransport([])), config).places == places
