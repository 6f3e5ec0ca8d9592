"""One run of a study or a sweep, with the record beside its folder of what it was made from."""

import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from umbel.api.result import OnRound
from umbel.api.runs import resume, simulate
from umbel.common.config.overrides import dotted, is_path_key
from umbel.common.config.schema import Config
from umbel.common.errors import UmbelError
from umbel.common.storage.files import make_folder, unused_path, write_atomic
from umbel.common.storage.migrations.runs import upgrade_origin
from umbel.common.storage.run_status import Record, read_json
from umbel.experiment import Source, read_experiment
from umbel.reports.troubles import troubles
from umbel.server.folder import RunFolder
from umbel.studies.fingerprints import DataDigests, own_code, umbel_digest

logger = logging.getLogger(__name__)

ORIGIN_FORMAT = 2


@dataclass(frozen=True)
class Job:
    """An experiment with some changes, and the folder for its run."""

    path: Path
    source: Source
    changes: Mapping[str, Any]

    @cached_property
    def asked(self) -> Config:
        """The experiment as it is given, before the data fills anything in."""
        return read_experiment(self.source, self.changes).config

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path)

    def beside(self, ending: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{ending}")

    def has_begun(self) -> bool:
        return (self.path / "config.toml").exists()

    def is_done(self) -> bool:
        return self.has_begun() and self.run.ended_well()

    def origin(self) -> Record:
        return upgrade_origin(read_json(self.beside("origin.json")))

    def note(self, **changes: Any) -> None:
        write_atomic(self.beside("origin.json"), json.dumps(self.origin() | changes, indent=2).encode() + b"\n")

    def notes(self) -> list[str]:
        """Return all that a reader of this run's figures should know."""
        origin = self.origin()
        if not self.is_done() and origin.get("error"):
            return [f"failed: {origin['error']}"]
        found = troubles(self.run) if self.has_begun() else ["not started"]
        if self.has_begun() and "code" not in origin:
            found.append("made before its code and data were recorded")
        elif self.has_begun() and origin["umbel_code"] != [umbel_digest()]:
            found.append("made with another version of Umbel's code")
        return found

    def what_has_changed(self, data: DataDigests) -> str:
        """Return what differs from when the run was made, or "" if nothing is known to."""
        origin = self.origin()
        if not self.has_begun() or "code" not in origin:
            return ""
        if changed := _differing(origin["settings"], _settings(self.asked)):
            return f"the setting {changed}"
        if changed := _differing(origin["code"], own_code(self.asked)):
            return f"the code of {changed}"
        changed = _differing(origin["data"], data.of(self.asked))
        return changed and f"the data in {changed}"

    def has_former_split(self) -> bool:
        """Return whether the run splits its patients as it was stored, and not as a new run of it would."""
        if not self.has_begun() or (config := self.run.config()).clients.split == self.asked.clients.split:
            return False
        options = config.task.options
        return bool(options.get("statistics") or options.get("public") or options.get("dataset") == "folder")

    def set_aside(self, root: Path, folder: Path) -> None:
        """Move the run, with the files beside it, to the same place under `folder` that it has under `root`."""
        place = folder / self.path.parent.relative_to(root)
        make_folder(place)
        with self.run.locked():
            for path in (self.path, self.beside("origin.json"), self.beside("log")):
                if path.exists():
                    path.rename(place / path.name)

    def record_start(self, data: DataDigests) -> None:
        if not self.has_begun():
            self.beside("origin.json").unlink(missing_ok=True)
            made_of = {"settings": _settings(self.asked), "code": own_code(self.asked), "data": data.of(self.asked)}
            self.note(format=ORIGIN_FORMAT, **made_of, versions={name: version(name) for name in ("umbel", "torch")})
        if "code" in (origin := self.origin()):
            self.note(error="", umbel_code=list(dict.fromkeys([*origin.get("umbel_code", []), umbel_digest()])))

    def carry_out(self, on_round: OnRound | None = None) -> None:
        """Start or resume the run in this process. A failure goes into the record."""
        try:
            if self.has_begun() and not self.run.failed_at_once():
                resume(self.path, on_round=on_round)
            else:
                simulate(self.source, overrides=self.changes, out=self.path, on_round=on_round)
        except UmbelError as error:
            self.note(error=str(error))


def set_outdated_aside(jobs: list[Job], root: Path, data: DataDigests) -> None:
    """Move the runs whose settings, code or data have changed out of the way, so that they are made again."""
    folder = unused_path(root / "outdated" / time.strftime("%Y%m%d-%H%M%S"))
    outdated = {job.path: (job, change) for job in jobs if (change := job.what_has_changed(data))}
    if not all(job.has_begun() for job in jobs):  # old runs and new ones would be tested on different patients
        outdated |= {job.path: (job, "how patients are split") for job in jobs if job.has_former_split()}
    for job, _ in outdated.values():
        job.set_aside(root, folder)
    if changes := ", ".join(dict.fromkeys(change for _, change in outdated.values())):
        logger.warning("%d run(s) are made again, since this has changed: %s. See %s.", len(outdated), changes, folder)


def _settings(config: Config) -> Record:
    """Return the keys that aren't paths. What those lead to has its digest, so a project can be moved."""
    keys = dotted(config.table())
    del keys["site_keys"]  # they follow from the task's keys
    return {key: value for key, value in keys.items() if not is_path_key(key.rpartition(".")[2])}


def _differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    return next((key for key in sorted({*before, *now}) if before.get(key) != now.get(key)), "")
