"""A run's run.json and the ends of its logs, for the commands that must not wait for torch to load."""

import json
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic

GOOD_ENDS = ("finished", "stopped")  # among the states in run.json
CARD_NAME = "model_card.md"
VERSIONS_NAME = "checkpoint/versions.json"  # the Umbel of each real site
_TAIL_BYTES = 1 << 20
_SHAPES = {"id": str, "state": str, "message": str, "round": int, "best": dict, "guarantee": list}

Record = dict[str, Any]


@dataclass(frozen=True)
class Display:
    """An `on_round` that only shows its arguments, and so needn't wait for the round's checkpoint."""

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
    for key, shape in _SHAPES.items():
        if key in status and not isinstance(status[key], shape):
            raise UsageError(
                f"{folder / 'run.json'} is damaged: {key} is {status[key]!r:.40}. Restore it from a copy.",
                code="damaged-file",
            )
    return status


def update_status(folder: Path, **changes: Any) -> Record:
    """Update run.json. The first call gives the run its id, under which sites and ledgers know it."""
    status = {"id": secrets.token_hex(8), **read_status(folder), **changes}
    write_atomic(folder / "run.json", json.dumps(status, indent=2).encode() + b"\n")
    return status


def job_key(job: str, key: str) -> str:
    """Return the name in run.json of a job's `state`, `message` or `outage`. Training is the job without a name."""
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
    return last_line(folder / "metrics.jsonl").get("round", 0)
