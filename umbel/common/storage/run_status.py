"""Reading and updating a run's status file, run.json, without torch, so that commands like `status` start fast."""

import json
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic

GOOD_ENDS = ("finished", "stopped")  # the states in run.json of a run that ended without an error
CARD_NAME = "model_card.md"
VERSIONS_NAME = "checkpoint/versions.json"  # the version of Umbel at each real site
_TAIL_BYTES = 1 << 20
_STATUS_TYPES = {"id": str, "state": str, "message": str, "round": int, "best": dict, "guarantee": list}

if TYPE_CHECKING:
    from pydantic import BaseModel

Result = TypeVar("Result", bound="BaseModel")
Record = dict[str, Any]


@dataclass(frozen=True)
class Display:
    """Marks an `on_round` callback that only shows progress.

    Such a callback reads no file of the run, so the server may call it before the round's checkpoint is written.
    """

    show: Callable[[Record, int], None]

    def __call__(self, record: Record, rounds: int) -> None:
        self.show(record, rounds)


def read_json(path: Path) -> Record:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise UsageError(f"{path} is damaged. Restore it from a copy.", code="damaged-file")
    return found


def read_status(folder: Path) -> Record:
    status = read_json(folder / "run.json")
    for key, kind in _STATUS_TYPES.items():
        if key in status and not isinstance(status[key], kind):
            raise UsageError(
                f"{folder / 'run.json'} is damaged: {key} is {status[key]!r:.40}. Restore it from a copy.",
                code="damaged-file",
            )
    return status


def update_status(folder: Path, **changes: Any) -> Record:
    """Write `changes` into run.json and return the result. The first call gives the run its random id."""
    status = {"id": secrets.token_hex(8), **read_status(folder), **changes}
    write_atomic(folder / "run.json", json.dumps(status, indent=2).encode() + b"\n")
    return status


def job_key(job: str, key: str) -> str:
    """Return the key under which a run's status file, run.json, stores a field of one job, such as a job's `state`.

    A job that follows training, such as adaptation, prefixes its name. Training has the empty name and the bare key.
    """
    return f"{job}_{key}" if job else key


def last_line(path: Path) -> Record:
    """Return the last whole line of a JSON Lines file, or an empty record if that can't be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return dict(json.loads(file.read().split(b"\n")[-2]))
    except (OSError, IndexError, TypeError, ValueError):
        return {}


def last_round(folder: Path) -> int:
    """Return the number of the last round in a run's metrics.jsonl, or 0 if there is none."""
    return last_line(folder / "metrics.jsonl").get("round", 0)


def read_result(path: Path, kind: type[Result], newest_format: int) -> Result | None:
    """Return the result that a JSON file of a run holds, checked against its class, or None if there is no file."""
    if not (stored := read_json(path)):
        return None
    if isinstance(stored.get("format"), int) and stored["format"] > newest_format:
        raise UsageError(f"{path} is from a newer Umbel. Upgrade Umbel to open it.", code="newer-format")
    try:
        return kind.model_validate(stored)
    except ValueError:
        raise UsageError(f"{path} is damaged. Restore it from a copy, or delete it.", code="damaged-file") from None
