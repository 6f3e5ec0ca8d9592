"""`umbel restore`: making a coordinator's folder from a backup, which may be older than the coordinator's last work.

A backup can't know what happened after it. So a restore admits only the sites that the operator names, starts no run,
and marks the runs and the ledger, so that no epsilon is reported as if nothing had been released since.
"""

import base64
import datetime
import math
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization

from umbel.common.config.settings import read_toml, suggest
from umbel.common.errors import UsageError
from umbel.common.storage.files import PRIVATE, make_private_folder, replace_synced, write_atomic
from umbel.common.storage.run_status import GOOD_ENDS, last_round
from umbel.common.storage.trail import record
from umbel.deployment.backup.archive import ArchiveReader, Manifest, StoredRun
from umbel.deployment.backup.making import STATE_NAME
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.records.site_keys import changing_keys
from umbel.privacy.ledger import Ledger, Void
from umbel.privacy.restoration import Restoration
from umbel.privacy.secure_sum.log import SumLog
from umbel.server.folder import RunFolder

LEFT_OUT_NAME = "sites-left-out"
_STAGING_NAME = ".restoring"
# A site refuses an attempt at a secure sum unless its number is above all that the site has seen. The next number is
# therefore put beyond any that a coordinator can have reached by now, even one restored from the same backup earlier.
_MOST_ATTEMPTS_PER_SECOND = 1000


def restore_backup(path: Path, target: Path, *, sites: Sequence[str], moved: bool) -> list[str]:
    """Make the coordinator's folder `target` from the backup at `path`, and return lines for the user.

    Nothing is left behind on an error. `umbel.restore` describes the arguments.
    """
    target = target.resolve()
    # A new volume's root has a lost+found.
    if target.exists() and not (target.is_dir() and all(each.name == "lost+found" for each in target.iterdir())):
        raise UsageError(
            f"{target} is not an empty folder, and a restore overwrites nothing. Choose a new one.",
            code="out-not-empty",
        )
    with ArchiveReader.open(path) as archive, _staging(target) as staging:
        manifest = archive.manifest
        if moved and manifest.serving:
            raise UsageError(
                f"`umbel serve` was running when {path} was made, so the coordinator may have gone on. Drop --moved, "
                "or stop the old coordinator and make a new backup.",
                code="backup-not-final",
            )
        archive.unpack(staging)
        done = _Restore(manifest, staging, target).run(sites, moved=moved)
    return [f"Restored the backup of {manifest.created.isoformat()} to {target}. Its checksums are right.", *done]


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """Yield a new private folder inside `target`, whose contents move up into `target` if the block ends well.

    The settings file moves last, so a folder whose restore was killed is no coordinator.
    """
    was_there = target.exists()
    make_private_folder(target)
    staging = target / _STAGING_NAME
    staging.mkdir(mode=0o700)
    try:
        yield staging
        for path in sorted(staging.iterdir(), key=lambda path: path.name == "coordinator.toml"):
            replace_synced(path, target / path.name)
    finally:
        shutil.rmtree(staging)
        if not was_there and not any(target.iterdir()):
            target.rmdir()


@dataclass
class _Restore:
    """Fits an unpacked backup in `staging` to its new place `target`, and to the time that has passed."""

    manifest: Manifest
    staging: Path
    target: Path

    def run(self, sites: Sequence[str], *, moved: bool) -> list[str]:
        done = self._move_state()
        coordinator = CoordinatorFolder(self.staging)
        make_private_folder(coordinator.state)
        runs = {run.origin: str(self.target / run.folder) for run in self.manifest.runs}
        record(
            coordinator.state, "restore", self.target, backup=self.manifest.created.isoformat(), moved=moved, runs=runs
        )
        with changing_keys(coordinator):
            done += self._admit(sites, moved=moved)
        if moved:
            for job in self.manifest.queue:
                coordinator.queue.add(self.target / job.folder, job.job, own_ledger=job.own_ledger)
        else:
            Ledger(coordinator.ledger_path).void(Void.LOST, run="")
            for run in self.manifest.runs:
                self._mark(run)
        return done + [self._describe(run, moved=moved) for run in self.manifest.runs]

    def _move_state(self) -> list[str]:
        """Point the settings at the restored state, so that the new coordinator never touches the old one's."""
        path = self.staging / "coordinator.toml"
        settings = read_toml(path)
        if settings.get("state_path") == STATE_NAME:
            return []
        write_atomic(path, tomli_w.dumps(settings | {"state_path": STATE_NAME}).encode(), mode=PRIVATE)
        return [f"The state is in {self.target / STATE_NAME}, and state_path in coordinator.toml now says so."]

    def _admit(self, sites: Sequence[str], *, moved: bool) -> list[str]:
        """Keep the keys of the named sites where `umbel serve` admits them, and move the other keys aside."""
        keys = {path.stem: path for path in sorted(self.staging.glob("sites/[!.]*.pub"))}
        if unknown := [name for name in sites if name not in keys]:
            raise UsageError(
                f"--site {unknown[0]}: the backup has no such site. {suggest(unknown[0], keys) if keys else ''}",
                code="site-not-admitted",
            )
        if keys and not (sites or moved):
            listed = "".join(f"\n  {name}  {_fingerprint(path)}" for name, path in keys.items())
            raise UsageError(
                "The backup can't know whether a site has been revoked, has withdrawn or has a new key since "
                f"{self.manifest.created.isoformat()}. Give --site NAME for each of these that still takes part with "
                f"the same key:{listed}",
                code="sites-unconfirmed",
            )
        done = []
        for name, path in keys.items():
            if name in sites or not sites:
                done.append(f"{name} is admitted, with the key {_fingerprint(path)}.")
                continue
            make_private_folder(self.staging / LEFT_OUT_NAME)
            replace_synced(path, self.staging / LEFT_OUT_NAME / path.name)
            done.append(
                f"{name} is not admitted, and its key is in {LEFT_OUT_NAME}/. If it has withdrawn, run "
                "`umbel withdraw` again, because the restored runs have its results."
            )
        return done

    def _mark(self, stored: StoredRun) -> None:
        """Record in a real run that it may have gone on after the backup, which its budget and its sums allow for."""
        run = RunFolder(self.staging / stored.folder)
        status = run.status()
        if status.get("sites") != "real":
            return
        earlier = Restoration.of(status)
        planned = max(stored.rounds, earlier.planned) if earlier else stored.rounds
        run.set_status(**Restoration(self.manifest.created.isoformat(), planned).as_status())
        if status.get("state") in ("submitted", "running"):
            run.set_status(state="interrupted", message="It was restored from a backup.")
        # This covers a run without the secure sum too, since a site may have demanded one after the backup.
        age = abs(datetime.datetime.now(datetime.UTC) - self.manifest.created).total_seconds()
        SumLog(run).skip(math.ceil(age * _MOST_ATTEMPTS_PER_SECOND))

    def _describe(self, stored: StoredRun, *, moved: bool) -> str:
        folder = self.target / stored.folder
        line = f"{stored.origin} is now {folder}."
        jobs = [job.job for job in self.manifest.queue if job.folder == stored.folder]
        if jobs and moved:
            return f"{line} It is queued, and goes on when `umbel serve` starts."
        if "" in jobs and RunFolder(self.staging / stored.folder).status().get("state") not in GOOD_ENDS:
            command = shlex.join(["umbel", "submit", "--coordinator", str(self.target), "--resume", str(folder)])
            reached = last_round(self.staging / stored.folder)
            return f"{line} It was at round {reached} of {stored.rounds}. If it is still wanted, run `{command}`."
        if any(jobs):
            return f"{line} Its job {jobs[0]!r} was unfinished. If that is still wanted, give its command again."
        return line


def _fingerprint(path: Path) -> str:
    """Return a public key's fingerprint, as `ssh-keygen -l` prints it."""
    try:
        key = serialization.load_ssh_public_key(path.read_bytes())
    except (ValueError, UnsupportedAlgorithm):
        return "(unreadable)"
    return "SHA256:" + base64.b64encode(serialization.ssh_key_fingerprint(key, hashes.SHA256())).decode().rstrip("=")
