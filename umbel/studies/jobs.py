"""One training run of a study, a sweep or a comparison, with a record (origin.json) of its settings, code and data."""

import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from umbel.api.federation import submit
from umbel.api.result import OnRound
from umbel.api.runs import resume, simulate
from umbel.common.config.overrides import dotted, is_path_key
from umbel.common.config.schema import Config
from umbel.common.config.settings import parse
from umbel.common.errors import UmbelError, UsageError, as_run_error
from umbel.common.storage.files import make_folder, unused_path, write_atomic
from umbel.common.storage.migrations.runs import upgrade_origin
from umbel.common.storage.run_status import Record, read_json
from umbel.defaults import task_with_solver
from umbel.experiment import Source, read_experiment
from umbel.reports.scores.validation import failure_word
from umbel.reports.troubles import troubles, unsound_notes
from umbel.server.folder import RunFolder
from umbel.statistics.solver import FitError
from umbel.studies.fingerprints import DataDigests, own_code, umbel_digest
from umbel.tasks.context import build_task

logger = logging.getLogger(__name__)

ORIGIN_FORMAT = 2


@dataclass(frozen=True)
class Job:
    """One training run that a study needs: an experiment, overrides of its settings, and the run's output folder."""

    path: Path
    source: Source
    changes: Mapping[str, Any]
    coordinator: Path | None = None  # of the real sites that train; None for a simulation
    tolerated: tuple[type[UmbelError], ...] = (UmbelError,)  # errors that are recorded, and not raised

    @cached_property
    def asked(self) -> Config:
        """The settings as the user gave them, before any key is filled in from the data."""
        return read_experiment(self.source, self.changes).config

    @cached_property
    def is_solved(self) -> bool:
        """Whether a new run would have a solver, such as Newton's method, in place of gradient descent."""
        return task_with_solver(self.asked).build_solver() is not None

    @property
    def was_solved(self) -> bool:
        """Whether the stored run has a solver."""
        return build_task(self.run.config()).build_solver() is not None

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path)

    def beside(self, ending: str) -> Path:
        """Return the path `FOLDER.ending` next to the run's folder, such as that of the run's log."""
        return self.path.with_name(f"{self.path.name}.{ending}")

    def has_begun(self) -> bool:
        return (self.path / "config.toml").exists()

    def is_done(self) -> bool:
        return self.has_begun() and self.run.ended_well()

    def require_usable_folder(self) -> None:
        """Raise if the output folder holds other files, or a simulation where a real run is wanted, or vice versa."""
        if not self.has_begun():
            RunFolder.require_free(self.path)
        elif (is_real := self.run.status().get("sites") == "real") != (self.coordinator is not None):
            remedy = (
                "was run on real sites. Give --coordinator DIR" if is_real else "is a simulation. Drop --coordinator"
            )
            raise UsageError(f"{self.path} {remedy}, or choose another --out.", code="other-kind-of-sites")

    def origin(self) -> Record:
        """Read the run's origin.json: its settings, the hashes of its code and data, and its last error."""
        return upgrade_origin(read_json(self.beside("origin.json")))

    def note(self, **changes: Any) -> None:
        """Update keys of origin.json, the file that records the run's settings, code, data and last error."""
        write_atomic(self.beside("origin.json"), json.dumps(self.origin() | changes, indent=2).encode() + b"\n")

    def notes(self) -> list[str]:
        """Return the caveats that belong beside this run's metrics in a table, such as why the run failed."""
        origin = self.origin()
        if not self.is_done() and origin.get("error"):
            return [f"{failure_word(origin)}: {origin['error']}", *unsound_notes(self.run.status())]
        found = troubles(self.run) if self.has_begun() else ["not started"]
        if self.has_begun() and "code" not in origin:
            found.append("made before its code and data were recorded")
        elif self.has_begun() and origin["umbel_code"] != [umbel_digest()]:
            found.append("made with another version of Umbel's code")
        return found

    def failure(self) -> Record:
        """Return under `failed` why the run has no model, and under `no_fit` whether the cause lies in the data."""
        origin = self.origin()
        return {"failed": origin.get("error") or self.notes()[0], **({"no_fit": True} if origin.get("no_fit") else {})}

    def what_has_changed(self, data: DataDigests) -> str:
        """Name the setting, code or data that has changed since the run began, or return "" if none is known to."""
        origin = self.origin()
        if not self.has_begun() or "code" not in origin:
            return ""
        if changed := self._changed_setting(origin):
            return f"the setting {changed}"
        if not self.is_solved and self.was_solved:  # a new [train] section may have nothing but default values
            return "the solver"
        if changed := first_difference(origin["code"], own_code(self.asked)):
            return f"the code of {changed}"
        changed = first_difference(origin["data"], data.of(self.asked))
        return changed and f"the data in {changed}"

    def has_these_settings(self) -> bool:
        """Return whether the run has begun, and its record has the settings that this job asks for."""
        return self.has_begun() and "settings" in (origin := self.origin()) and not self._changed_setting(origin)

    def _changed_setting(self, origin: Record) -> str:
        # A record lacks the keys that Umbel has gained since it was written, and their defaults change nothing.
        defaults = _settings(parse(Config, {"task": {"name": self.asked.task.name}}))
        return first_difference(defaults | origin["settings"], defaults | _settings(self.asked))

    def has_outdated_split(self) -> bool:
        """Return whether the stored run splits its patients into training and test sets unlike a new run would."""
        if not self.has_begun() or (config := self.run.config()).clients.split == self.asked.clients.split:
            return False
        options = config.task.options
        return bool(options.get("statistics") or options.get("public") or options.get("dataset") == "folder")

    def has_outdated_solver(self) -> bool:
        """Return whether the stored run has gradient descent by default, where a new run would have a solver."""
        if not (self.has_begun() and self.is_solved):
            return False
        return "solver" not in self.run.config().task.options and not self.was_solved

    def set_aside(self, root: Path, folder: Path) -> None:
        """Move the run's folder, log and origin.json from under `root` to the same relative place under `folder`."""
        place = folder / self.path.parent.relative_to(root)
        make_folder(place)
        with self.run.locked():
            for path in (self.path, self.beside("origin.json"), self.beside("log")):
                if path.exists():
                    path.rename(place / path.name)

    def record_start(self, data: DataDigests) -> None:
        """Record a new run's settings and its code and data hashes. For a resumed run, add this version of Umbel."""
        if not self.has_begun():
            self.beside("origin.json").unlink(missing_ok=True)
            made_of = {"settings": _settings(self.asked), "code": own_code(self.asked), "data": data.of(self.asked)}
            self.note(format=ORIGIN_FORMAT, **made_of, versions={name: version(name) for name in ("umbel", "torch")})
        if "code" in (origin := self.origin()):
            self.note(
                error="", no_fit=False, umbel_code=list(dict.fromkeys([*origin.get("umbel_code", []), umbel_digest()]))
            )

    def carry_out(self, on_round: OnRound | None = None) -> None:
        """Start or resume the training run. An error of a type in `tolerated` is saved in origin.json, not raised."""
        resumes = self.has_begun() and not self.run.failed_at_once()
        try:
            if self.coordinator is None and resumes:
                resume(self.path, on_round=on_round)
            elif self.coordinator is None:
                simulate(self.source, overrides=self.changes, out=self.path, on_round=on_round)
            elif resumes:
                submit(coordinator=self.coordinator, resume=self.path, on_round=on_round)
            else:
                submit(
                    self.source, coordinator=self.coordinator, overrides=self.changes, out=self.path, on_round=on_round
                )
        except self.tolerated as error:
            self.note(error=str(error), no_fit=isinstance(error, FitError))


@contextmanager
def naming(folder: Path) -> Iterator[None]:
    """Begin the message of any mistake in the block with the row and the setting whose runs go into `folder`."""
    try:
        with as_run_error():
            yield
    except UsageError as error:
        raise UsageError(f"With {folder.parent.name}/{folder.name}: {error}", code=error.code) from None


def fold_jobs(job: Job, folds: int, folder: Path) -> list[Job]:
    """Return the runs, under `folder`, that cross-validate a job's experiment within its training rows."""
    if not {"folds", "fold"} <= build_task(job.asked).split_keys:
        raise UsageError(
            "Cross-validation is for the tabular task. Other tasks can be tested with clients.holdout and several "
            "seeds.",
            code="not-a-table",
        )
    return [
        replace(job, path=folder / f"fold={fold}", changes={**job.changes, "task.folds": folds, "task.fold": fold})
        for fold in range(1, folds + 1)
    ]


def set_outdated_aside(jobs: Sequence[Job], root: Path, data: DataDigests) -> None:
    """Move the runs whose settings, code or data have changed out of the way, so that they are made again."""
    folder = unused_path(root / "outdated" / time.strftime("%Y%m%d-%H%M%S"))
    outdated = {job.path: (job, change) for job in jobs if (change := job.what_has_changed(data))}
    if not all(job.has_begun() for job in jobs):  # old runs and new ones would be tested or fitted differently
        outdated |= {job.path: (job, "how patients are split") for job in jobs if job.has_outdated_split()}
        outdated |= {job.path: (job, "the solver") for job in jobs if job.has_outdated_solver()}
    for job, _ in outdated.values():
        job.set_aside(root, folder)
    if changes := ", ".join(dict.fromkeys(change for _, change in outdated.values())):
        logger.warning(
            "%d run(s) are made again, since this has changed: %s. See %s.",
            len(outdated),
            changes,
            folder,
            extra={"code": "runs-outdated"},
        )


def _settings(config: Config) -> Record:
    """Return an experiment's settings as a flat mapping without file paths, so that moving a project changes none."""
    keys = dotted(config.table())
    del keys["site_keys"]  # they follow from the task's keys
    return {key: value for key, value in keys.items() if not is_path_key(key.rpartition(".")[2])}


def first_difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Return the first key, in alphabetical order, whose value differs between two mappings, or ""."""
    return next((key for key in sorted({*before, *now}) if before.get(key) != now.get(key)), "")
