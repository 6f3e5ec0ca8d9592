"""Deleting what a site holds for runs that are over. Ledgers, the audit log and models are never touched."""

import logging
import shutil
import time
from pathlib import Path

from rich.filesize import decimal

from umbel.client.policy.refusal import Refusal
from umbel.client.records.adapted import REQUEST_NAME
from umbel.common.storage.files import write_atomic
from umbel.common.storage.trail import record

logger = logging.getLogger(__name__)

_DAY = 86_400


def model_folder(state: Path, run: str) -> Path:
    """Return the folder for the last model of a run, which the coordinator sends when the run ends."""
    return state / "models" / run


def require_unpruned(state: Path, run: str) -> None:
    """Refuse a run that has been pruned. Its deleted state recorded which requests must never get a second answer."""
    if (state / "pruned" / run).exists():
        raise Refusal(
            "this site has pruned the run's state; start a new run, with start_from for its model", code="pruned"
        )


def prune_runs(state: Path, *, ended: bool, idle_days: float | None, automatic: bool = False) -> list[str]:
    """Delete the state of runs idle for over `idle_days`, and with `ended` of finished runs. Return their ids.

    `automatic` tells the audit trail that the running site does this by itself, for `prune_after_days`.
    """
    pruned = []
    for folder in sorted(state.glob("runs/*")):
        files = [path.stat() for path in folder.rglob("*") if path.is_file()]
        used_at = max((each.st_mtime for each in files), default=folder.stat().st_mtime)
        model = model_folder(state, folder.name) / "model.safetensors"
        is_over = ended and model.exists() and model.stat().st_mtime >= used_at
        is_idle = idle_days is not None and used_at < time.time() - idle_days * _DAY
        if (is_over or is_idle) and not any(state.glob(f"adapted/{folder.name}/*/{REQUEST_NAME}")):
            record(state, "prune", folder.name, reason="ended" if is_over else "idle", automatic=automatic)
            write_atomic(state / "pruned" / folder.name, b"")
            shutil.rmtree(folder)
            logger.info("Pruned run %s, which held %s.", folder.name, decimal(sum(each.st_size for each in files)))
            pruned.append(folder.name)
    return pruned
