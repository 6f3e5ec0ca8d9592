"""What a backup holds, and what a restore does with a good, a damaged or a crafted file."""

import hashlib
import json
import os
import shutil
import subprocess
import threading
import zipfile
from pathlib import Path

import pytest

import umbel
from tests.support.backups import provisioned
from tests.support.errors import raises
from tests.support.hospitals import edit
from tests.support.manual import umbel_commands_under
from umbel.common.storage.files import append_synced, exclusive, write_atomic
from umbel.common.storage.run_status import read_status, update_status
from umbel.deployment.backup.snapshot import snapshot
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.privacy.ledger import Charge, Cost, Ledger

BOTH = ["north", "south"]


def write_run(path, state):
    write_atomic(Path(path, "config.toml"), b"rounds = 5\n")
    write_atomic(Path(path, "checkpoint/server.safetensors"), os.urandom(100))
    update_status(Path(path), sites="real", state=state)
    return Path(path).resolve()


def contents(folder):
    """Return a folder's files, apart from the audit trail, which may gain lines."""
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != "audit.jsonl"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def coordinator():
    coordinator = provisioned()
    Ledger(coordinator.ledger_path).charge([Charge("run", "", "1", Cost(1.0, 0.5))])
    append_synced(coordinator.state / "audit.jsonl", "a line of the trail\n")
    for name in ("superlink.db", "superlink.db-objects/reply", "superlink.log", "flwr/apps/app"):
        write_atomic(coordinator.state / name, b"")
    coordinator.queue.add(write_run("runs/study", "running"), "", own_ledger=False)
    coordinator.queue.add(write_run(coordinator.state / "survey-1", "running"), "survey", own_ledger=False)
    write_run("runs/older/study", "finished")
    return coordinator


def test_the_manuals_move_brings_back_every_file_and_the_queue(coordinator, command):
    before = contents(coordinator.path)
    making, restoring, _ = umbel_commands_under("backup.md", "Moving a coordinator", {"coordinator": coordinator.path})
    assert [command(*words)[0] for words in (making, restoring)] == [0, 0]
    assert contents(coordinator.path) == before
    after = contents("moved")
    kept = ["coordinator.toml", "ca.pem", "server.pem", "server.key", "sites/north.pub", "sites/south.pub"]
    kept += ["app/pyproject.toml", "state/ledger.jsonl", "state/ledger.head"]
    assert sorted(name for name in after if not name.startswith(("runs/", "state/queue/"))) == sorted(kept)
    assert all(after[name] == before[name] for name in kept)
    assert Path("moved/state/audit.jsonl").read_text().startswith((coordinator.state / "audit.jsonl").read_text())
    (entry,) = CoordinatorFolder(Path("moved")).queue.entries()
    assert entry.folder.parent == Path("moved/runs").resolve()
    assert contents(entry.folder) == contents("runs/study")
    assert entry.folder.name == "study"
    assert contents("moved/runs/study-2") == contents("runs/older/study")
    private = [Path("backups/move.zip"), Path("moved"), Path("moved/server.key"), entry.folder / "checkpoint"]
    assert [path.stat().st_mode & 0o777 for path in private] == [0o600, 0o700, 0o600, 0o700]


def test_a_site_that_was_revoked_after_the_backup_is_not_let_in_again(coordinator):
    umbel.backup(coordinator.path, "backup.zip")
    umbel.provision("federation", revoke=["south"])
    with raises("sites-unconfirmed", "north", "south"):
        umbel.restore("backup.zip", "restored")
    with raises("site-not-admitted", "north"):
        umbel.restore("backup.zip", "restored", sites=["nort"])
    assert not Path("restored").exists()
    done = umbel.restore("backup.zip", "restored", sites=["north"])
    assert [path.name for path in Path("restored/sites").iterdir()] == ["north.pub"]
    assert CoordinatorFolder(Path("restored")).queue.entries() == []
    assert read_status(Path("restored/runs/study"))["state"] == "interrupted"
    assert f"--resume {Path('restored/runs/study').resolve()}" in done[-1]


def test_a_keys_fingerprint_is_that_of_openssh(coordinator):
    if not shutil.which("ssh-keygen"):
        pytest.skip("install openssh-client")
    umbel.backup(coordinator.path, "backup.zip")
    printed = subprocess.check_output(["ssh-keygen", "-l", "-f", "federation/sites/north/site.key"], text=True)
    with raises("sites-unconfirmed", printed.split()[1]):
        umbel.restore("backup.zip", "restored")


def test_a_backup_of_a_serving_coordinator_is_no_move(coordinator):
    with exclusive(coordinator.state, "Another `umbel serve`"):
        umbel.backup(coordinator.path, "backup.zip")
    with raises("backup-not-final"):
        umbel.restore("backup.zip", "restored", moved=True)


def test_nothing_is_overwritten(coordinator):
    umbel.backup(coordinator.path, "backup.zip")
    Path("dangling").symlink_to("nowhere")
    before = contents(".")
    for taken in ("backup.zip", "runs", "dangling"):
        with raises("file-exists"):
            umbel.backup(coordinator.path, taken)
    for taken in (coordinator.path, "runs", "backup.zip"):
        with raises("out-not-empty"):
            umbel.restore("backup.zip", taken, sites=BOTH)
    for wrong in ("missing", "federation/sites"):
        with raises("no-run"):
            umbel.backup(coordinator.path, "other.zip", runs=[wrong])
    assert contents(".") == before
    Path("volume/lost+found").mkdir(parents=True)
    umbel.restore("backup.zip", "volume", sites=BOTH)


def test_a_state_folder_elsewhere_is_restored_inside_the_new_folder(coordinator):
    elsewhere = coordinator.state.rename(Path("elsewhere").resolve())
    edit(coordinator.path / "coordinator.toml", {"state_path": str(elsewhere)})
    umbel.backup(coordinator.path, "backup.zip")
    before = contents(elsewhere)
    umbel.restore("backup.zip", "restored", sites=BOTH)
    new = CoordinatorFolder(Path("restored"))
    assert (new.state, Ledger(new.ledger_path).spent().total()) == (Path("restored/state").resolve(), 1)
    assert contents(elsewhere) == before


def test_a_damaged_backup_is_refused_or_restores_the_same_files(coordinator):
    umbel.backup(coordinator.path, "backup.zip")
    umbel.restore("backup.zip", "whole", moved=True)
    raw = Path("backup.zip").read_bytes()
    damaged = [b"", raw[: len(raw) // 2], raw[:-1]]
    damaged += [raw[:at] + bytes([raw[at] ^ 0x41]) + raw[at + 1 :] for at in range(0, len(raw), 131)]
    refused = 0
    for content in damaged:
        Path("damaged.zip").write_bytes(content)
        try:
            umbel.restore("damaged.zip", "restored", moved=True)
        except umbel.UsageError as error:
            assert error.code == "damaged-backup"  # noqa: PT017
            assert not Path("restored").exists()
            refused += 1
        else:  # the byte was in a field that nothing reads, such as a member's date
            files = [each for each in contents("whole").items() if "queue" not in each[0]]
            assert all(each in contents("restored").items() for each in files)
            shutil.rmtree("restored")
    assert refused > len(damaged) * 0.7


def rewritten(change, members=None):
    """Return a copy of backup.zip with further members, whose manifest has been through `change`."""
    with zipfile.ZipFile("backup.zip") as source, zipfile.ZipFile("crafted.zip", "w") as target:
        manifest = json.loads(source.read("manifest.json"))
        for name in manifest["files"]:
            target.writestr(name, source.read(name))
        for member, content in (members or {}).items():
            target.writestr(member, content)
            manifest["files"][getattr(member, "filename", member)] = hashlib.sha256(content).hexdigest()
        change(manifest)
        target.writestr("manifest.json", json.dumps(manifest))
    return "crafted.zip"


def test_a_crafted_backup_writes_nothing_outside_its_target(coordinator, tmp_path):
    umbel.backup(coordinator.path, "backup.zip")
    outside = tmp_path / "outside"
    for name in ("../../outside", str(outside), "sites/../../../outside"):
        with raises("damaged-backup"):
            umbel.restore(rewritten(lambda manifest: None, {name: b"x"}), "restored", sites=BOTH)
    for change in (
        lambda manifest: manifest["runs"][0].update(folder="../../runs/study"),
        lambda manifest: manifest["queue"][0].update(folder="elsewhere"),
        lambda manifest: manifest["files"].update({"ca.pem": "0" * 64}),
        lambda manifest: manifest["files"].update({"absent": "0" * 64}),
        lambda manifest: manifest["files"].pop("coordinator.toml"),
    ):
        with raises("damaged-backup"):
            umbel.restore(rewritten(change), "restored", sites=BOTH)
    with raises("newer-format"):
        umbel.restore(rewritten(lambda manifest: manifest.update(format=2)), "restored", sites=BOTH)
    assert (outside.exists(), Path("restored").exists()) == (False, False)
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    umbel.restore(rewritten(lambda manifest: None, {link: bytes(outside)}), "restored", sites=BOTH)
    assert not Path("restored/link").is_symlink()


def test_a_folder_that_cannot_be_read_fails_the_backup(coordinator, monkeypatch):
    listed = Path.iterdir

    def closed(path):
        if path.name == "checkpoint":
            raise PermissionError
        return listed(path)

    monkeypatch.setattr(Path, "iterdir", closed)
    with pytest.raises(PermissionError):
        umbel.backup(coordinator.path, "backups/backup.zip")
    assert list(Path("backups").iterdir()) == []


def test_a_snapshot_is_of_one_moment_while_another_thread_commits():
    """The writer appends a line to a log and then replaces a checkpoint, so the log is never behind or two ahead."""
    files = {name: Path(name) for name in ("log", *(f"still-{number}" for number in range(20)), "checkpoint")}
    for path in files.values():
        path.write_bytes(b"")
    over = threading.Event()

    def commit():
        number = 0
        while not over.wait(0.0005):
            append_synced(files["log"], "x")
            write_atomic(files["checkpoint"], b"x" * (number := number + 1))

    writer = threading.Thread(target=commit)
    writer.start()
    try:
        rounds = set()
        while len(rounds) < 30:
            with snapshot(lambda: files) as found:
                log, checkpoint = (len(file.read(size)) for file, size in (found["log"], found["checkpoint"]))
            assert log - checkpoint in (0, 1)
            rounds.add(checkpoint)
    finally:
        over.set()
        writer.join()
