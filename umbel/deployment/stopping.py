"""Stopping a run at a coordinator, for Ctrl-C and for `umbel stop`."""

import contextlib
from pathlib import Path

from umbel.common.errors import RunError, UsageError
from umbel.common.storage.files import INTERRUPT_NAME
from umbel.common.storage.trail import record_or_warn
from umbel.deployment.coordinator import CoordinatorFolder


def require_stoppable(coordinator: CoordinatorFolder, folder: Path) -> None:
    """Raise `UsageError` unless the run in `folder` is in the queue, or is running without having passed it."""
    with contextlib.closing(coordinator.control()) as control:
        if any(entry.folder == folder for entry in coordinator.queue.entries()):
            return
        with contextlib.suppress(RunError):  # nothing runs while `umbel serve` is down
            if any(run.out == str(folder) and not run.finished for run in control.runs()):
                return
    raise UsageError(
        f"{folder} is neither queued nor running at this coordinator. `umbel status` lists the runs' folders.",
        code="not-running",
    )


def stop_run(coordinator: CoordinatorFolder, folder: Path, *, by: str) -> None:
    """Take the run in `folder` out of the queue, and stop its ServerApp. `by` tells the trail what asked for it."""
    record_or_warn(coordinator.state, "stop", folder, by=by)
    with contextlib.suppress(OSError):  # the marker comes first, since a follower looks for it once the entry is gone
        (folder / INTERRUPT_NAME).touch()
    for entry in coordinator.queue.entries():
        if entry.folder == folder:
            entry.remove()
    with contextlib.suppress(RunError), contextlib.closing(coordinator.control()) as control:
        control.stop_runs(folder)
