"""The states of a coordinator's sites and runs, as `umbel status` shows them."""

import contextlib
import datetime
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.common.storage.files import INTERRUPT_NAME
from umbel.common.storage.notices import Notices
from umbel.common.storage.run_status import VERSIONS_NAME, Record, last_line, last_round, read_json, read_status
from umbel.common.version import VERSION
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.transport.flower.control import FlowerRun, Node
from umbel.transport.flower.patience import ANSWER_SECONDS

_SITE_STATES = {"registered": "never connected", "unregistered": "revoked"}


def overview(coordinator: CoordinatorFolder, timeout: float = ANSWER_SECONDS) -> dict[str, list[Record]]:
    """Return the coordinator's version under "coordinator", and a record for each of its "sites" and "runs".

    Raise `RunError` if the SuperLink leaves a request unanswered for `timeout` seconds.
    """
    with contextlib.closing(coordinator.control(timeout)) as control:
        nodes = control.nodes()
        runs = control.runs()
    latest = {run.out: run for run in runs}  # a resumed run shows once
    first = {run.out: run.submitted_at for run in reversed(runs)}
    queued = [str(entry.folder) for entry in coordinator.queue.entries()]
    versions: Record = {}
    for run in runs:
        with contextlib.suppress(OSError, UsageError):
            versions |= read_json(Path(run.out, VERSIONS_NAME))
    admitted = {node.name for node in nodes if node.status != "unregistered"}
    return {
        "coordinator": [{"version": coordinator.serving_version(), "installed": VERSION}],
        "sites": [
            _site(node, versions)
            for node in sorted(nodes, key=lambda node: node.name)
            if node.status != "unregistered" or node.name not in admitted  # hide the old key of a readmitted site
        ],
        "runs": [
            _run(Path(out), latest.get(out), queued, first.get(out, ""), coordinator.notices)
            for out in dict.fromkeys([*latest, *queued])
        ],
    }


def _site(node: Node, versions: Record) -> Record:
    contact = node.last_contact and datetime.datetime.fromtimestamp(node.last_contact, datetime.UTC).isoformat()
    return {
        "name": node.name or str(node.id),
        "state": _SITE_STATES.get(node.status, node.status),
        "connected": node.connected_at[:19],
        "last_contact": (contact or "")[:19],
        "version": versions.get(node.name, ""),
    }


def _run(folder: Path, flower_run: FlowerRun | None, queued: list[str], submitted: str, notices: Notices) -> Record:
    number = last_round(folder)
    with contextlib.suppress(OSError, UsageError):  # Flower's first run on the folder stands in if run.json has no time
        submitted = read_status(folder).get("submitted", submitted)
    if flower_run and not flower_run.finished:
        state = "running"
    elif flower_run is None or str(folder) in queued:
        state = "starting" if queued[:1] == [str(folder)] else "queued"
    else:
        state = _end_of(folder) or flower_run.outcome
    return {
        "folder": str(folder),
        "state": state,
        "round": number,
        "submitted": submitted[:19],
        "waiting": _waiting(folder, number, notices) if state == "running" else "",
    }


def _waiting(folder: Path, number: int, notices: Notices) -> str:
    """Say whom a job that is at work waits for, if anyone. `number` is the run's last finished round."""
    reasons = []
    if awaited := notices.awaited(folder):
        reasons.append(f"for approval at {', '.join(awaited)}: `umbel site --pending`, then `--approve ID`")
    event = last_line(folder / "events.jsonl")  # a run whose sample is secret logs no events here
    is_wait = event.get("kind") == "waiting" and not event["site"]  # a single site's wait is one for its approval
    if is_wait and (event["round"] > number or (not number and not awaited)):
        reasons.append(event["detail"])
    return "; ".join(reasons)


def _end_of(folder: Path) -> str:
    """Return how a run ended according to its own run.json, or "" if that file can't be read.

    Flower's status is not enough, since Flower also reports "stopped" for a run that was cleaned up after a crash.
    """
    try:
        state = read_status(folder).get("state", "")
    except (OSError, UsageError):
        return ""
    if state in ("submitted", "running"):  # the ServerApp died before it could record its end
        return "interrupted" if (folder / INTERRUPT_NAME).exists() else "failed"
    return state
