"""Sites that are ahead of the coordinator, outside the synchronous rounds of a restored run."""

import shutil

import pytest

import umbel
from tests.support.backups import NO_PRIVACY, play, provisioned, queue_run, restored
from tests.support.errors import logged, raises
from tests.support.hospitals import HospitalTransport, write_hospital
from umbel.common.failures import Failure
from umbel.server.folder import RunFolder

pytestmark = pytest.mark.slow

NAMES = ["north", "south"]


class Resident(HospitalTransport):
    def __init__(self, files):
        super().__init__(files)
        for site in self.sites.values():
            site.environment.resident = True


def test_a_quafl_site_does_not_offer_a_restored_run_its_model_of_a_later_round():
    coordinator = provisioned()
    files = [write_hospital(name, {}) for name in NAMES]
    changes = {"rounds": 4, "clients.count": 2, "strategy.name": "quafl", "strategy.interval": 0.01}
    run = queue_run(coordinator, NO_PRIVACY | changes)

    def after_round(number):
        if number == 1:
            umbel.backup(coordinator.path, "backup.zip")

    play(coordinator, run, files, after_round=after_round, transport=Resident)
    with raises("sites-ahead"):
        play(*restored("backup.zip", sites=NAMES), files, transport=Resident)


def test_no_site_trains_from_an_empty_state_for_an_old_copy_of_a_run_folder(caplog):
    coordinator = provisioned()
    files = [write_hospital(name, {}) for name in NAMES]
    run = queue_run(coordinator, NO_PRIVACY | {"rounds": 5, "clients.count": 2, "algorithm.name": "fedper"})
    copy = run.path.with_name("copy")
    play(coordinator, run, files, after_round=lambda number: number == 1 and shutil.copytree(run.path, copy))
    with raises("no-quorum", Failure.AHEAD.value):
        play(coordinator, RunFolder.open(copy), files)
    assert (len(RunFolder(copy).metrics()), logged(caplog, "state-lost")) == (1, [])
