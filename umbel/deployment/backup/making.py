"""`umbel backup`: which of a coordinator's files go into a backup. This module doesn't import torch."""

import datetime
import itertools
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from rich.filesize import decimal

from umbel.common.config.settings import read_toml
from umbel.common.errors import UsageError
from umbel.common.storage.files import LOCK_NAME, TEMPORARY_SUFFIX, is_held
from umbel.common.storage.run_status import read_status
from umbel.common.storage.trail import record_or_warn
from umbel.common.version import VERSION
from umbel.deployment.backup.archive import BACKUP_FORMAT, ArchiveWriter, Manifest, QueuedJob, StoredRun
from umbel.deployment.backup.snapshot import Listing, snapshot
from umbel.deployment.coordinator import CoordinatorFolder

STATE_NAME = "state"
_OWN_FILES = ("*.toml", "*.pem", "*.key")
_OWN_FOLDERS = ("app", "sites")
_NEVER = ("*.lock", f"*{TEMPORARY_SUFFIX}")
# Flower's database and folders hold the sites' replies in transit, and `umbel serve` builds them again from the keys.
# The manifest has the queue, because the runs' paths change.
_NOT_OF_THE_STATE = ("*.db", "*.db-*", "*.log", "*.log.1", "flwr", "mode.json", "queue")


def make_backup(coordinator: CoordinatorFolder, path: Path, added: Sequence[Path]) -> list[str]:
    """Write a backup of the coordinator, its queued runs and the run folders `added`. Return lines for the user."""
    runs = _Runs()
    extra = _run_folders(added)
    queue: list[QueuedJob] = []

    def coordinator_and_queue() -> dict[str, Path]:
        files = _coordinator_files(coordinator)
        queue.clear()
        for entry in coordinator.queue.entries():
            # A job in the state folder belongs to a command that is waiting for it, and has no use without that.
            if (entry.folder / "config.toml").exists() and not entry.folder.is_relative_to(coordinator.state):
                run = runs.add(entry.folder)
                queue.append(QueuedJob(folder=run.folder, job=entry.job, own_ledger=entry.own_ledger))
                files |= _run_files(run)
        return files

    with ArchiveWriter.create(path) as archive:
        record_or_warn(coordinator.state, "backup", path.resolve(), runs=extra)  # a full disk must not prevent a backup
        serving = _is_serving(coordinator)
        created = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
        _store(archive, coordinator_and_queue)
        queued = {job.folder for job in queue}
        for run in map(runs.add, extra):
            if run.folder not in queued:
                _store(archive, partial(_run_files, run))
        stored = [run for run in runs.by_origin.values() if f"{run.folder}/config.toml" in archive.digests]
        archive.finish(
            Manifest(
                format=BACKUP_FORMAT,
                umbel=VERSION,
                created=created,
                serving=serving or _is_serving(coordinator),
                runs=stored,
                queue=queue,
                files=archive.digests,
            )
        )
    return [
        *(f"Added the {'queued ' if run.folder in queued else ''}run {run.origin}." for run in stored),
        f"Wrote {path} ({decimal(path.stat().st_size)}). It holds the coordinator's private key, so keep it private.",
    ]


class _Runs:
    """Gives each run folder its place in the backup: runs/ and its own name, with a number if that is taken."""

    def __init__(self) -> None:
        self.by_origin: dict[Path, StoredRun] = {}

    def add(self, folder: Path) -> StoredRun:
        if folder in self.by_origin:
            return self.by_origin[folder]
        taken = {run.folder for run in self.by_origin.values()}
        numbered = (f"runs/{folder.name}-{number}" for number in itertools.count(2))
        place = next(each for each in itertools.chain([f"runs/{folder.name}"], numbered) if each not in taken)
        read_status(folder)  # a damaged run.json is told now, and not on the day of the restore
        if not isinstance(rounds := read_toml(folder / "config.toml").get("rounds"), int):
            raise UsageError(f"{folder / 'config.toml'} has no rounds. Restore it from a copy.", code="damaged-file")
        self.by_origin[folder] = StoredRun(folder=place, origin=str(folder), rounds=rounds)
        return self.by_origin[folder]


def _run_folders(added: Sequence[Path]) -> list[Path]:
    """Return the run folders that the user means. Each path is one, or is a folder of them."""
    found: list[Path] = []
    for path in added:
        runs = _runs_under(path)
        is_empty = path.is_dir() and not any(path.iterdir())  # as before a coordinator's first run
        if not (runs or is_empty):
            raise UsageError(f"--run {path} holds no run. Name a run's folder, or a folder of them.", code="no-run")
        found += runs
    return list(dict.fromkeys(found))


def _runs_under(path: Path) -> list[Path]:
    if (path / "config.toml").exists():
        return [path.resolve()]
    return [run for child in sorted(path.iterdir()) for run in _runs_under(child)] if path.is_dir() else []


def _store(archive: ArchiveWriter, listing: Listing) -> None:
    with snapshot(listing) as files:
        for name, (file, size) in files.items():
            archive.add(name, file, size)


def _coordinator_files(coordinator: CoordinatorFolder) -> dict[str, Path]:
    """Return the coordinator's settings, keys and state, by their names in the backup."""
    files = {path.name: path for pattern in _OWN_FILES for path in coordinator.path.glob(pattern) if path.is_file()}
    for name in _OWN_FOLDERS:
        files |= _files_under(coordinator.path / name, name)
    if coordinator.state.exists():
        for path in coordinator.state.iterdir():
            if not _matches(path, _NOT_OF_THE_STATE) and not (path / "config.toml").exists():
                files |= _files_under(path, f"{STATE_NAME}/{path.name}")
    return files


def _run_files(run: StoredRun) -> dict[str, Path]:
    return dict(_files_under(Path(run.origin), run.folder))


def _files_under(path: Path, name: str) -> Iterator[tuple[str, Path]]:
    """Yield the file `path`, or the files in that folder, each with its name in the backup. Links are followed.

    A folder that can't be read raises an error, since a backup without its files would pass for a whole one.
    """
    if _matches(path, _NEVER):
        return
    if path.is_file():
        yield name, path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _files_under(child, f"{name}/{child.name}")


def _matches(path: Path, patterns: Sequence[str]) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in patterns)


def _is_serving(coordinator: CoordinatorFolder) -> bool:
    # Looking at a lock creates its file, and one that root's backup had created would shut the service out.
    return (coordinator.state / LOCK_NAME).exists() and is_held(coordinator.state)
