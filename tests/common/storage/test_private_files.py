"""Files with replies or secrets are private whatever the umask, and a killed writer's copy doesn't last."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.runs import simulate
from umbel.common.storage.files import PRIVATE, make_private_file, remove_leftovers, write_atomic
from umbel.deployment import processes
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.provisioning import provision
from umbel.deployment.superlink import running_superlink
from umbel.privacy.secure_sum.keys import identity_path, own_identity
from umbel.privacy.secure_sum.record import Record, erase_unfinished_attempts

DIES_WRITING = """
import os, sys, pathlib
from umbel.common.storage.files import PRIVATE, write_atomic
os.fsync = lambda _: os._exit(9)
write_atomic(pathlib.Path(sys.argv[1]), b"old secret", mode=PRIVATE)
"""


@pytest.fixture(autouse=True)
def _open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def open_to_others(*paths):
    return [path.name for path in paths if path.stat().st_mode & 0o077]


def leftovers(folder="."):
    return sorted(path.name for path in Path(folder).rglob("*.partial"))


def die_writing(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert subprocess.run([sys.executable, "-c", DIES_WRITING, path]).returncode == 9
    assert leftovers()


def coordinator():
    fleet, control = processes.free_ports(2)
    provision(Path("federation"), address=f"127.0.0.1:{fleet}", control_port=control)
    return CoordinatorFolder(Path("federation/coordinator"))


def test_saving_a_record_removes_a_killed_writers_copy_of_it_and_of_no_other():
    die_writing(Path("north.secure"))
    Path(".north.secure.1.2.partial").touch()
    Record(channel=bytes(32)).save(Path("north.secure"))
    assert leftovers() == [".north.secure.1.2.partial"]


def test_making_an_identity_removes_the_key_of_a_killed_try():
    die_writing(identity_path(Path("state"), "north"))
    own_identity(Path("state"), "north")
    assert not leftovers()


def test_a_private_file_does_not_take_the_mode_of_a_leftover_with_the_same_process_id():
    Path(f".key.{os.getpid()}.partial").touch()
    write_atomic(Path("key"), b"secret", mode=PRIVATE)
    assert not open_to_others(Path("key"))


def test_a_file_that_is_still_being_written_is_no_leftover():
    def pieces():
        yield b"first"
        remove_leftovers(Path())
        yield b" second"

    Path("notes.partial").touch()
    write_atomic(Path("file"), pieces())
    assert (Path("file").read_bytes(), leftovers()) == (b"first second", ["notes.partial"])


def test_a_checkpoint_is_private_and_a_resume_closes_and_clears_an_open_one():
    checkpoint = simulate({"rounds": 1}).folder / "checkpoint"
    assert not open_to_others(checkpoint)
    checkpoint.chmod(0o755)
    for name in ("identities/.a.key.7.partial", "runs/1/.a.secure.7.partial", "runs/1/a/.1-f.safetensors.7.partial"):
        write_atomic(checkpoint / "sites" / name, b"secret")
    umbel.resume(checkpoint.parent, overrides={"rounds": 2})
    assert (open_to_others(checkpoint), leftovers()) == ([], [])


def test_the_end_of_a_run_erases_an_unfinished_attempt_and_keeps_its_number():
    begun = Record(channel=bytes(32), attempt=4, round=2, digest=b"d", mask_key=b"k", seed=b"s", own_share=b"o")
    begun.save(Path("dropped.secure"))
    begun.finished(b"shares").save(Path("survivor.secure"))
    erase_unfinished_attempts(Path())
    assert Record.open(Path("dropped.secure")) == Record(channel=bytes(32), attempt=4, round=2)
    assert Record.open(Path("survivor.secure")) == begun.finished(b"shares")


def test_a_childs_log_and_its_older_part_are_private(monkeypatch):
    monkeypatch.setattr(processes, "MAX_LOG_BYTES", 1)
    old, new = Path("old.log"), Path("logs/new.log")
    for path in (old, Path("old.log.1")):
        path.write_text("earlier\n")
    with processes.Children() as children:
        for log in (old, new):
            children.start([sys.executable, "-c", "print('a cell')"], log=log).wait()
    processes.rotate(new)
    assert not open_to_others(old, Path("old.log.1"), new, Path("logs/new.log.1"))
    assert (old.read_text(), Path("logs/new.log.1").read_text()) == ("earlier\na cell\n", "a cell\n")


def test_a_log_that_is_no_regular_file_keeps_its_mode():
    os.mkfifo("pipe")
    make_private_file(Path("pipe"))
    assert open_to_others(Path("pipe"))


def test_an_existing_state_folder_is_closed_with_its_databases():
    folder = coordinator()
    folder.queue.path.mkdir(parents=True)
    for name in ("superlink.db", "superlink.db-wal", "superlink.db-shm", "insecure.db"):
        (folder.state / name).touch()
    folder.close_state()
    assert not open_to_others(folder.state, *folder.state.iterdir())


def test_another_account_is_told_why_it_cannot_use_the_state_folder(monkeypatch):
    folder = coordinator()
    monkeypatch.setattr(os, "access", lambda _, mode: mode == os.F_OK)
    with raises("wrong-account"):
        folder.control()


@pytest.mark.slow
def test_a_running_superlink_keeps_its_database_and_its_log_private():
    folder = coordinator()
    with running_superlink(folder):
        files = list(folder.state.glob("superlink.*"))
        assert {"superlink.db", "superlink.db-wal", "superlink.db-shm", "superlink.log"} <= {p.name for p in files}
        assert not open_to_others(folder.state, *files)
