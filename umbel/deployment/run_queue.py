"""A coordinator's queue of runs. It is kept in files, so it survives the end of `umbel submit` or `umbel serve`."""

import json
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path

from umbel.common.storage.files import is_held, write_atomic

logger = logging.getLogger(__name__)

QUEUE_FORMAT = 1
# What the audit trail calls each job: the name of the command that asks for it.
_JOB_NAMES = {"": "train", "assess": "evaluate", "survey": "stats", "cohort": "stats"}


def job_name(job: str) -> str:
    return _JOB_NAMES.get(job, job)


@dataclass(frozen=True)
class Entry:
    """One queued job on a run folder, stored in the file `path`. The entry stays in the queue until the job ends."""

    path: Path
    folder: Path
    job: str  # empty for training, or else adapt, assess, survey or cohort
    own_ledger: bool  # whether the run keeps its own privacy ledger instead of using the coordinator's

    def is_queued(self) -> bool:
        return self.path.exists()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


class RunQueue:
    """A queue of jobs, as a folder with a file for each. The process that runs the jobs holds the folder's lock."""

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
        """Return whether some process, such as `umbel serve`, is working through the queue."""
        return self.path.is_dir() and is_held(self.path)
