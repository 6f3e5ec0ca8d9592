"""The states of a coordinator's sites and runs, as `umbel status` shows them."""

import contextlib
import datetime
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.common.storage.files import INTERRUPT_NAME
from umbel.common.storage.run_status import VERSIONS_NAME, Record, last_line, last_round, read_json, read_status
from umbel.common.version import VERSION
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.transport.flower.control import FlowerRun, Node

_SITE_STATES = {"registered": "never connected", "unregistered": "revoked"}


def overview(coordinator: CoordinatorFolder) -> dict[str, list[Record]]:
    """Return the coordinator's version under "coordinator", and a record for each of its "sites" and "runs"."""
    with contextlib.closing(coordinator.control()) as control:
        nodes = control.nodes()
        runs = control.runs()
    latest = {run.out: run for run in runs}  # a resumed run shows once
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
        "runs": [_run(Path(out), latest.get(out), queued) for out in dict.fromkeys([*latest, *queued])],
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


def _run(folder: Path, flower_run: FlowerRun | None, queued: list[str]) -> Record:
    number = last_round(folder)
    if flower_run and not flower_run.finished:
        state = "running"
    elif flower_run is None or str(folder) in queued:
        state = "starting" if queued[:1] == [str(folder)] else "queued"
    else:
        state = _end_of(folder) or flower_run.outcome
    event = last_line(folder / "events.jsonl")  # a run whose sample is secret logs no events here
    waits = state == "running" and event.get("kind") == "waiting" and event["round"] > number
    return {
        "folder": str(folder),
        "state": state,
        "round": number,
        "submitted": flower_run.submitted_at[:19] if flower_run else "",
        "waiting": event["detail"] if waits else "",
    }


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
