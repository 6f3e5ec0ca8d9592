"""The run folder. docs/formats.md describes its files."""

import json
import math
import os
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Self

import tomli_w

from umbel.common.config.overrides import is_path_key
from umbel.common.config.plans import read_plan
from umbel.common.config.schema import CONFIG_FORMAT, Config, Plan
from umbel.common.config.settings import parse, read_toml
from umbel.common.errors import Outage, UmbelError, UsageError
from umbel.common.interrupts import repeated_interrupts_ignored
from umbel.common.storage.files import (
    INTERRUPT_NAME,
    LOCK_NAME,
    TEMPORARY_SUFFIX,
    append_synced,
    csv_rows,
    csv_text,
    exclusive,
    is_held,
    make_private_folder,
    unused_path,
    write_atomic,
)
from umbel.common.storage.migrations.experiments import plan_in_format_1, upgrade_adaptation, upgrade_config
from umbel.common.storage.migrations.runs import upgrade_checkpoint
from umbel.common.storage.run_status import GOOD_ENDS, Record, job_key, read_json, read_status, update_status
from umbel.common.storage.state import State, load_state, save_state
from umbel.experiment import make_plan
from umbel.privacy.config import asks_for_privacy
from umbel.privacy.units import privacy_of
from umbel.server.logs import committed_part, read_lines
from umbel.server.sites.accepted import Accepted, Changes
from umbel.server.sites.recorder import Event, Participation, Transfer
from umbel.server.sites.roster import sole_trainer

CHECKPOINT_FORMAT = 2
SECRET = "coordinator-only"
_SECRET_NOTICE = """\
This folder is the coordinator's own. It shows which sites took part in each round, and client-level privacy holds
only while that stays secret. Share neither this folder nor checkpoint/.
"""
_ACCEPTED = "checkpoint/accepted.jsonl"
_EXPORTS = "checkpoint/exports.jsonl"
_ROUND_LOGS = ("metrics.jsonl", "traffic.csv", "participation.csv")
_LOGS = (*_ROUND_LOGS, *(f"{SECRET}/{name}" for name in _ROUND_LOGS), _ACCEPTED)


class RunFolder:
    """The files of one run: its config, status, logs, models and checkpoint.

    The checkpoint is the only commit point: on a resume, log lines from after the checkpoint are cut off. Methods with
    a `secret` argument choose between a public log and its counterpart in coordinator-only/.
    """

    def __init__(self, path: Path) -> None:
        self.path = path = path.resolve()
        self.model_path = path / "model.safetensors"
        self.best_path = path / "best.safetensors"
        self.sites_path = path / "checkpoint" / "sites"
        self.ledger_path = path / "checkpoint" / "ledger.jsonl"
        self.release_path = path / "checkpoint" / "release.safetensors"
        self._config_path = path / "config.toml"
        self.adaptation_path = path / "checkpoint" / "adaptation"
        self.checkpoint_path = path / "checkpoint" / "server.safetensors"
        self._home_path = path / "checkpoint" / "home"  # where the folder was when its config was written
        self._plan_path = path / "checkpoint" / "plan.json"
        self._stop_path = path / ".stop"
        self._interrupt_path = path / INTERRUPT_NAME

    @classmethod
    def require_free(cls, path: Path) -> None:
        """Raise `UsageError` unless a new run may use `path`: it is new, empty, or has a run that failed at once."""
        if (path / "config.toml").exists():
            if cls(path).failed_at_once():
                return
            problem = f"{path} holds another run. Go on with {cls(path).resuming()}, or choose another --out."
            raise UsageError(problem, code="out-holds-run")
        if path.exists() and not (path.is_dir() and all(map(_is_ignorable, path.iterdir()))):
            raise UsageError(f"{path} is not an empty folder. Choose another --out.", code="out-not-empty")

    @classmethod
    def create(cls, path: Path, config: Config) -> Self:
        cls.require_free(path)
        run = cls(path)
        with run.locked():
            cls.require_free(path)
            if run.failed_at_once():
                for name in ("checkpoint", SECRET):
                    shutil.rmtree(path / name, ignore_errors=True)
                for name in ("events.jsonl", "partition.json", "report.html", "run.json"):
                    (path / name).unlink(missing_ok=True)
            run.write_config(config)
        return run

    @classmethod
    def open(cls, path: Path) -> Self:
        if not (path / "config.toml").is_file():
            problem = f"{path} holds no run: it has no config.toml. Start one with `umbel simulate`."
            raise UsageError(problem, code="no-run")
        return cls(path)

    def locked(self) -> AbstractContextManager[None]:
        return exclusive(self.path, "Another run")

    def in_use(self) -> bool:
        return is_held(self.path)

    def config(self) -> Config:
        table = read_toml(self._config_path)
        if isinstance(table.get("format"), int) and table["format"] > CONFIG_FORMAT:
            raise UsageError(f"{self.path} is from a newer Umbel. Upgrade Umbel to open it.", code="newer-format")
        if os.access(self._home_path, os.R_OK):
            table = _relocated(table, Path(os.fsdecode(self._home_path.read_bytes())), self.path)
        if table.get("format") != CONFIG_FORMAT:
            table = upgrade_config(table, begun=self.has_begun())
        if isinstance(table.get("adapt"), dict) and self.adaptation_path.exists():
            table["adapt"] = upgrade_adaptation(table["adapt"])
        return parse(Config, table)

    def plan(self, config: Config) -> bytes:
        """Store and return the encoded plan, which is the part of the config that the sites are sent.

        Stored bytes are reused while they describe the same plan, even if this release would encode it differently,
        because the privacy ledgers' charges and the sites' stored replies are keyed by their hash.
        """
        if read_toml(self._config_path).get("format") != CONFIG_FORMAT:
            self.write_config(self.config())  # the upgrade depends on `has_begun`, which is about to change
        plan = make_plan(config, self.set_status()["id"])
        stored = [
            path.read_bytes() for path in [self._plan_path, *self.sites_path.glob("plans/*.json")] if path.exists()
        ]
        candidates = [*stored, plan_in_format_1(plan.model_dump(mode="json"))]
        raw = next((each for each in candidates if _encodes(each, plan)), plan.model_dump_json().encode())
        if not (self._plan_path.exists() and raw == stored[0]):
            write_atomic(self._plan_path, raw)
        return raw

    def has_begun(self) -> bool:
        """Return whether the folder has a checkpoint or a model, or its run may have spent any privacy budget."""
        if self.checkpoint_path.exists() or self.model_path.exists():
            return True
        # A real run's ledgers are elsewhere, so any private run that sites have joined may have been paid for.
        is_private = asks_for_privacy(read_toml(self._config_path))
        return is_private and any(
            event.kind == "joined" for secret in (False, True) for event in self.events(secret=secret)
        )

    def write_config(self, config: Config) -> None:
        table = config.table() | {"privacy": privacy_of(config).table()}
        if not config.lora.rank:
            del table["lora"]
        write_atomic(self._config_path, tomli_w.dumps({"format": CONFIG_FORMAT, **table}).encode())
        make_private_folder(self._home_path.parent)
        write_atomic(self._home_path, os.fsencode(self.path))

    def status(self) -> Record:
        return read_status(self.path)

    def set_status(self, **changes: Any) -> Record:
        return update_status(self.path, **changes)

    def note_interrupt(self) -> None:
        """Leave a marker file that says that the user interrupted the run.

        The process that runs the rounds needs the marker, since Flower's stop can reach it as any kind of error.
        """
        self._interrupt_path.touch()

    def ask_to_stop(self, reason: str) -> None:
        """Leave a file that tells the process that runs the rounds to end the run after its current round."""
        write_atomic(self._stop_path, reason.encode(errors="replace"))

    def take_stop(self) -> str | None:
        """Return the reason of a request to stop, if there is one, and forget the request."""
        if not self._stop_path.exists():
            return None
        reason = self._stop_path.read_text(encoding="utf-8")
        self._stop_path.unlink()
        return reason

    def interrupt_noted(self) -> bool:
        return self._interrupt_path.exists()

    def ending(self, error: BaseException) -> tuple[str, str]:
        """Return the `state` and the `message` for run.json, for a run or another job that `error` has ended."""
        if not isinstance(error, Exception) or self.interrupt_noted():
            return "interrupted", ""
        return "failed", str(error) if isinstance(error, UmbelError) else repr(error)

    def note_end(self, job: str, error: BaseException) -> None:
        state, message = self.ending(error)
        fields = {"state": state, "message": message, "outage": isinstance(error, Outage | OSError)}
        self.set_status(**{job_key(job, key): value for key, value in fields.items()})

    @contextmanager
    def job(self, name: str) -> Iterator[None]:
        """Record in run.json whether a job such as adaptation, done in the `with` block, runs, finishes or fails."""
        with self.interruptible(name):
            self.set_status(**{f"{name}_state": "running", f"{name}_message": ""})
            try:
                yield
            except BaseException as error:
                self.note_end(name, error)
                raise
            self.set_status(**{f"{name}_state": "finished"})

    @contextmanager
    def interruptible(self, job: str = "") -> Iterator[None]:
        """Make sure that Ctrl-C doesn't leave a job `running` in run.json, even if it comes while the job is ending."""
        with repeated_interrupts_ignored():
            try:
                yield
            except KeyboardInterrupt:
                if self.status().get(job_key(job, "state")) == "running":
                    self.set_status(**{job_key(job, "state"): "interrupted"})
                raise

    def ended_well(self) -> bool:
        return self.status().get("state") in GOOD_ENDS

    def on_virtual_clock(self) -> bool:
        return self.status().get("clock") == "virtual"

    def resuming(self, coordinator: object = "DIR") -> str:
        """Return the command that resumes the run, in backticks for use in a message."""
        real = self.status().get("sites") == "real"
        words = ["submit", "--coordinator", str(coordinator), "--resume"] if real else ["resume"]
        return f"`umbel {shlex.join([*words, str(self.path)])}`"

    def failed_at_once(self) -> bool:
        """Return whether the run failed before finishing a round or spending privacy, so a new run may replace it."""
        ledgers = self.path.glob("checkpoint/**/ledger*.jsonl")
        kept = [self.checkpoint_path, self.model_path, self.release_path, *ledgers]
        if (status := self.status()).get("state") != "failed" or any(path.exists() for path in kept):
            return False
        # A real run's ledgers are elsewhere, so it counts as paid for if a round would cost anything.
        return status.get("sites") != "real" or not privacy_of(self.config()).releases(1.0, 1)

    def metrics(self, *, secret: bool = False) -> list[Record]:
        return read_lines(self.log_path("metrics.jsonl", secret))

    def events(self, *, secret: bool = False) -> list[Event]:
        lines = read_lines(path := self.log_path("events.jsonl", secret))
        if any(line.keys() != set(Event._fields) for line in lines):
            raise UsageError(f"{path} has a line that Umbel didn't write. Take it out.", code="damaged-file")
        return [Event(**line) for line in lines]

    def log_event(self, event: Event, *, secret: bool) -> None:
        append_synced(self.log_path("events.jsonl", secret, create=True), json.dumps(event._asdict()) + "\n")

    def log_metrics(self, record: Mapping[str, Any], *, secret: bool = False) -> None:
        finite = {name: value if value is not None and math.isfinite(value) else None for name, value in record.items()}
        append_synced(self.log_path("metrics.jsonl", secret, create=True), json.dumps(finite) + "\n", can_wait=True)

    def log_traffic(self, number: int, transfers: Sequence[Transfer], *, secret: bool) -> None:
        _append_rows(self.log_path("traffic.csv", secret, create=True), number, Transfer._fields, transfers)

    def log_participation(self, number: int, used: Sequence[Participation], *, secret: bool) -> None:
        _append_rows(self.log_path("participation.csv", secret, create=True), number, Participation._fields, used)

    def participation(self) -> list[dict[str, str]]:
        """Return the rows of the public participation.csv."""
        path = self.path / "participation.csv"
        return csv_rows(path.read_text(encoding="utf-8")) if path.exists() else []

    def trainers(self) -> set[str]:
        """Return the sites whose updates are in the model, or none if client-level privacy keeps that secret."""
        return set(self.first_rounds())

    def first_rounds(self) -> dict[str, int]:
        """Return the round of each site's first used update. A withdrawn site's rows are gone, so run.json has its."""
        rounds = {row["site"]: int(row["round"]) for row in reversed(self.participation())}
        return rounds | {site: first for site, first in self.status().get("withdrawn", {}).items() if first}

    def note_export(self, folder: Path) -> None:
        """Remember where a real run's model was exported, for `umbel withdraw`, unless the run is read-only."""
        if self.status().get("sites") == "real" and os.access(self.checkpoint_path.parent, os.W_OK):
            append_synced(self.path / _EXPORTS, json.dumps({"folder": str(folder.resolve())}) + "\n")

    def exports(self) -> list[Path]:
        return [Path(line["folder"]) for line in read_lines(self.path / _EXPORTS)]

    def sole_trainer(self) -> str | None:
        """Return the site's name if only one site has trained this run's model, and otherwise None."""
        return sole_trainer(self.config(), self.trainers())

    def write_adaptation(self, summary: Record, rows: Sequence[Sequence[object]]) -> None:
        write_atomic(self.path / "adaptation.csv", csv_text([("site", "method", "score"), *rows]).encode())
        write_atomic(self.path / "adaptation.json", json.dumps(summary, indent=2).encode() + b"\n")

    def adaptation(self) -> Record:
        return read_json(self.path / "adaptation.json")

    def write_site_results(self, results: Record) -> None:
        rows: list[Sequence[object]] = [("site", "n", "metric", "value", "low", "high", "note")]
        for site, own in results["sites"].items():
            for name, each in own.get("metrics", {"": {"undefined": own.get("note")}}).items():
                rows.append([site, own.get("n"), name, *map(each.get, ("value", "low", "high", "undefined"))])
        write_atomic(self.path / "sites.csv", csv_text(rows).encode())
        write_atomic(self.path / "sites.json", json.dumps(results, indent=2).encode() + b"\n")

    def site_results(self) -> Record:
        return read_json(self.path / "sites.json")

    def write_mix(self, sites: Record) -> None:
        write_atomic(self.path / "partition.json", json.dumps({"format": 1, "sites": sites}).encode() + b"\n")

    def mix(self) -> Record:
        """Return each simulated site's number of examples and class counts, or {} if the run has not stored them."""
        return read_json(self.path / "partition.json").get("sites", {})

    def accepted(self, checkpoint: State) -> Accepted:
        """Return the record of each site's last used update, as it was at this checkpoint."""
        path = self.path / _ACCEPTED
        size = checkpoint["logs"][_ACCEPTED]
        if _size(path) < size:
            raise UsageError(f"{path} is missing or cut short. Restore it from a copy.", code="damaged-file")
        return Accepted(read_lines(path, size))

    def write_checkpoint(self, path: Path, state: State, accepted: Changes) -> None:
        if accepted:
            append_synced(self.path / _ACCEPTED, json.dumps(accepted) + "\n", can_wait=True)
        logs = {name: _size(self.path / name) for name in _LOGS}
        save_state(path, {**state, "logs": logs}, version=CHECKPOINT_FORMAT)

    def checkpoint(self) -> State | None:
        if self.checkpoint_path.exists():
            return upgrade_checkpoint(load_state(self.checkpoint_path, version=CHECKPOINT_FORMAT))
        if self.status().get("state") == "withdrawn":
            problem = (
                f"The only site that trained {self.path} has withdrawn, and its model is deleted. Start a new run."
            )
            raise UsageError(problem, code="run-withdrawn")
        if self.model_path.exists():  # starting again would overwrite a trained model
            problem = f"{self.checkpoint_path} is missing. Start a new run with --set start_from={self.path}."
            raise UsageError(problem, code="no-checkpoint")
        return None

    def trained_checkpoint(self) -> State:
        """Return the checkpoint, for work that needs a trained model."""
        if (checkpoint := self.checkpoint()) is None:
            raise UsageError(f"{self.path} has no model yet. Go on with {self.resuming()}.", code="no-model")
        return checkpoint

    def picked_threshold(self, number: int | None) -> float | None:
        """Return the decision threshold that the run has picked for round `number`'s model, if it has picked one."""
        if logged := next((line.get("threshold") for line in self.metrics() if line["round"] == number), None):
            return logged
        picked = self.status().get("threshold", {})  # of a last round that was not scored
        return picked.get("value") if picked.get("round") == number else None

    def roll_back(self, checkpoint: State | None, *, for_training: bool = True) -> None:
        """Restore the run's files to the last checkpoint, by removing what a killed process wrote after it.

        A damaged file raises an error before any is changed. Without `for_training` the per-round logs stay as they
        are, since only training appends to them.
        """
        if checkpoint and "id" not in self.status():
            problem = f"{self.path / 'run.json'} is missing or lacks the run's id. Restore it from a copy."
            raise UsageError(problem, code="damaged-file")
        kept = {}
        if for_training:
            for name in _LOGS:
                path = self.path / name
                kept[path] = committed_part(path, checkpoint["logs"][name], checkpoint["round"]) if checkpoint else b""
        for secret in (False, True):
            if (path := self.log_path("events.jsonl", secret)).exists():
                self.events(secret=secret)  # raises if a line is damaged
                content = path.read_bytes()
                kept[path] = content[: content.rfind(b"\n") + 1]  # events stay, as they tell why a round failed
        self._interrupt_path.unlink(missing_ok=True)
        make_private_folder(self.checkpoint_path.parent)
        for path, content in kept.items():
            found = path.read_bytes() if path.exists() else b""
            if not found.startswith(content):
                write_atomic(path, content)
            elif len(found) > len(content):
                os.truncate(path, len(content))  # unlike a rewrite, this works on a full disk
        for folder in (self.path, self.checkpoint_path.parent, self.path / "snapshots"):
            for path in folder.glob(f".*{TEMPORARY_SUFFIX}"):
                path.unlink()

    def log_path(self, name: str, secret: bool, *, create: bool = False) -> Path:
        if secret and create and not (notice := self.path / SECRET / "README.txt").exists():
            write_atomic(notice, _SECRET_NOTICE.encode())
            notice.parent.chmod(0o700)
        return self.path / SECRET / name if secret else self.path / name


def choose_folder(out: str | os.PathLike[str] | None, name: str) -> Path:
    """Return the path for a new run's folder: `out`, once checked to be free, or else a timestamped one in runs/."""
    if out is not None:
        RunFolder.require_free(Path(out))
        return Path(out)
    return unused_path(Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"))


def _encodes(raw: bytes, plan: Plan) -> bool:
    try:
        return read_plan(raw).table() == plan.table()
    except UsageError:  # a damaged copy is simply replaced
        return False


def _is_ignorable(path: Path) -> bool:
    return path.name in (LOCK_NAME, ".DS_Store") or (path.name.startswith(".") and path.suffix == TEMPORARY_SUFFIX)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _append_rows(path: Path, number: int, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    first = [] if _size(path) else [["round", *header]]
    append_synced(path, csv_text([*first, *([number, *row] for row in rows)]), can_wait=True)


def _relocated(table: Mapping[str, Any], before: Path, now: Path) -> dict[str, Any]:
    """Return a config for a run folder that has moved from `before` to `now`, with its broken paths moved along."""
    result = dict(table)
    for key, value in table.items():
        if isinstance(value, Mapping):
            result[key] = _relocated(value, before, now)
        elif is_path_key(key) and isinstance(value, str) and not os.path.exists(value):  # noqa: PTH110 (never raises)
            moved = os.path.normpath(now / os.path.relpath(value, before))
            result[key] = moved if os.path.exists(moved) else value  # noqa: PTH110
    return result
