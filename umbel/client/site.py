"""A real site: it follows its own file as that changes, and records what it sends."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from umbel.client.environment import Environment
from umbel.client.records.audit import Audit
from umbel.client.records.ledger import SiteLedger
from umbel.client.runtime import ClientRuntime, Request
from umbel.client.settings import read_site_file
from umbel.common.config.catalog import import_from
from umbel.common.errors import UsageError, WireError
from umbel.common.failures import Failure
from umbel.common.storage.files import make_private_folder, remove_leftovers
from umbel.common.wire.frames import Action, Instruction, Reply, Status, status_of
from umbel.privacy.accounting import filter_epsilon
from umbel.privacy.ledger import LedgerError

logger = logging.getLogger(__name__)

# These pick the SuperNode, the ledger and the code.
_FIXED = ("name", "connection", "state_path", "witness_path", "pooled", "import_path")
_SENT = {
    "join": "its greeting",
    "rejoin": "its greeting",
    "train": "an update",
    "evaluate": "scores",
    "adapt": "the outcome of adaptation",
    "assess": "scores",
    "survey": "statistics of its table",
}


class Site:
    """The one site that a hospital's process plays."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.settings = read_site_file(path)
        self.environment = Environment(self.settings, lambda _: self.ledger())
        import_from(self.settings.import_path)
        self._audit = Audit(self.settings.state_path, self.settings.name)
        self._ledger: SiteLedger | None = None
        self._writable = True
        self._open_runtime()

    def ledger(self) -> SiteLedger:
        """Return the one ledger of this process, which so remembers its charges through any edit or deletion."""
        if self._ledger is None:
            make_private_folder(self.settings.state_path)
            remove_leftovers(self.settings.state_path)
            ledger = SiteLedger(self.settings)
            ledger.adopt()
            self._ledger = ledger
        return self._ledger

    def answer(self, instruction: bytes, body: bytes) -> bytes:
        """Return the reply. Nothing leaves under settings that the file no longer has, or without an audit line."""
        try:
            raw = self._answer(instruction, body)
        except OSError as error:
            if self._writable:
                logger.error("%s answers nothing until it can write to its state folder: %s", self.settings.name, error)
            self._writable = False
            return Reply.failed(Failure.STORAGE).encode()
        except Exception:  # a stock SuperNode would send the exception's text to the server
            logger.exception("%s failed to answer.", self.settings.name)
            return Reply.failed(Failure.OTHER).encode()
        self._writable = True
        return raw

    def _answer(self, instruction: bytes, body: bytes) -> bytes:
        make_private_folder(self.settings.state_path)
        read = None
        with contextlib.suppress(WireError):
            read = Instruction.decode(instruction)
        try:
            self._follow_file()
        except UsageError as error:
            logger.error("%s answers nothing for now. %s", self.settings.name, error)
            raw = Reply.failed(Failure.SITE_FILE).encode()
            plan = None
        else:
            raw = self._standing_refusal(read) or self._fresh_answer(read, instruction, body)
            plan = self._runtime.plan
        line = self._audit.record(read, plan, raw, voids=self._runtime.voided_by(read, raw))
        if line["voids"]:
            with contextlib.suppress(LedgerError):  # whichever ledger is opened next takes it from the audit log
                self.ledger().void(line["voids"], run=line["run"])
        self._tell_operator(line)
        return raw

    def adapt(self) -> list[Path]:
        """Do the adaptation that a strict site has put off, and return the folders with its models and scores."""
        return self._runtime.adapt_waiting(self.settings.name)

    def _standing_refusal(self, read: Instruction | None) -> bytes | None:
        """Return the refusal of some work again, if the coordinator only asks whether the site has changed its mind."""
        return self._refused[1] if read and read.action is Action.REJOIN and self._refused[0] == read.plan else None

    def _fresh_answer(self, read: Instruction | None, instruction: bytes, body: bytes) -> bytes:
        (raw,) = self._runtime.answer([Request(self.settings.name, instruction, body)])
        if read and read.action not in (Action.JOIN, Action.REJOIN, Action.POLL):
            self._refused = (read.plan, raw) if status_of(raw) == Status.REFUSED else (b"", b"")
        return raw

    def _tell_operator(self, line: dict[str, Any]) -> None:
        withheld = line["action"] == "adapt" and not line["figures"]
        if line["status"] != "ok" or withheld or not (what := _SENT.get(line["action"])):
            return
        if line["action"] == "train" and line["masked"]:
            what = "a masked update"
        if line["action"] == "train" and line["noised"]:
            ledger = self.ledger()
            policy = self.settings.policy
            unit = policy.counted_unit(self._runtime.plan)
            total = filter_epsilon(ledger.enforced(unit), delta=policy.delta)
            void = ", though void" if ledger.void_for(unit) else ""
            what += f" with noise, which brings its total to epsilon {total:.3g}{void}"
        elif line["action"] == "train":
            what += " without noise"
        logger.info("Run %s, round %s: sent %s (%s).", line["run"], line["round"], what, decimal(line["bytes"]))

    def _open_runtime(self) -> None:
        self._runtime = ClientRuntime(self.settings, self.environment)
        self._refused = b"", b""  # a plan's digest, and the reply
        if closed := self.settings.policy.why_closed:
            logger.warning("%s.", closed)
        for warning in self.settings.policy.warnings():
            logger.warning("%s", warning)

    def _follow_file(self) -> None:
        if (settings := read_site_file(self._path)) == self.settings:
            return
        if fixed := [key for key in _FIXED if getattr(settings, key) != getattr(self.settings, key)]:
            raise UsageError(f"{fixed[0]} has changed in {self._path}. Restart the site.")
        if self._ledger:
            self._ledger.follow(settings)
        self._runtime.close()
        self.settings = settings
        self._open_runtime()  # which holds the run's plan against the new terms
        logger.info("%s has changed, and is in force now.", self._path)
