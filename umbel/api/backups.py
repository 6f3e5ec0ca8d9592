"""Backing up a coordinator, and restoring it. Each function imports only what it needs, so a backup starts fast."""

from collections.abc import Sequence
from pathlib import Path

from umbel.api.arguments import PathLike


def backup(coordinator: PathLike, file: PathLike, *, runs: Sequence[PathLike] = ()) -> list[str]:
    """Write a coordinator's keys, settings, ledger, audit trail and queued runs to one file, even while it serves.

    The result is a list of lines that say what was done.

    Args:
        coordinator: The coordinator's folder, as `provision` wrote it.
        file: The backup to write, which must not exist yet. Only its owner can read it.
        runs: Further run folders to include, such as finished ones, or folders of run folders.
    """
    from umbel.deployment.backup.making import make_backup
    from umbel.deployment.coordinator import CoordinatorFolder

    return make_backup(CoordinatorFolder(Path(coordinator)), Path(file), [Path(run) for run in runs])


def restore(file: PathLike, coordinator: PathLike, *, sites: Sequence[str] = (), moved: bool = False) -> list[str]:
    """Verify a backup, and make a coordinator's folder from it, with the backup's runs in its subfolder runs/.

    The result is a list of lines that say what was done, and how to go on with each unfinished run.

    Args:
        file: A backup that `backup` wrote.
        coordinator: The folder to make. It must be new or empty.
        sites: The backup's sites that still take part with the same keys. No other site is admitted.
        moved: Whether the old coordinator was stopped before the backup, and nothing has been done with it or with a
            copy of it since. The queue then goes on by itself, the ledger is taken as complete, and without `sites`
            every site is admitted.
    """
    from umbel.deployment.backup.restoring import restore_backup

    return restore_backup(Path(file), Path(coordinator), sites=sites, moved=moved)
