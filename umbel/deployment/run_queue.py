"""The runs that wait for a coordinator, as files, so that they outlast `umbel submit` and `umbel serve` alike."""

import json
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path

from umbel.common.storage.files import is_held, write_atomic

logger = logging.getLogger(__name__)

QUEUE_FORMAT = 1


@dataclass(frozen=True)
class Entry:
    """Some work on a run folder. It is in the queue until that work has ended."""

    path: Path
    folder: Path
    job: str  # empty for training, or else adapt, assess or survey
    own_ledger: bool

    def is_queued(self) -> bool:
        return self.path.exists()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


class RunQueue:
    """A folder with a file for each entry. The process that works through it holds its lock."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, folder: Path, job: str, *, own_ledger: bool) -> Entry:
        entry = Entry(self.path / f"{time.time_ns()}-{os.getpid()}.json", folder, job, own_ledger)
        fields = {"format": QUEUE_FORMAT, "folder": str(folder), "job": job, "own_ledger": own_ledger}
        write_atomic(entry.path, json.dumps(fields).encode())
        return entry

    def entries(self) -> list[Entry]:
        """Return the entries, oldest first."""
        found = []
        for path in sorted(self.path.glob("[!.]*.json")):
            try:
                fields = json.loads(path.read_bytes())
                found.append(Entry(path, Path(fields["folder"]), fields["job"], fields["own_ledger"]))
            except FileNotFoundError:
                continue
            except (ValueError, KeyError, TypeError):
                logger.warning("%s is damaged, and is set aside. Submit its run again with --resume.", path)
                path.rename(path.with_suffix(".damaged"))
        return found

    def is_served(self) -> bool:
        return self.path.is_dir() and is_held(self.path)
