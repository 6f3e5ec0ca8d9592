"""A real site: it follows its own file as that changes, and records what it sends."""

import contextlib
import logging
from pathlib import Path

from rich.filesize import decimal

from umbel.client.audit import Audit
from umbel.client.host import Host, Request
from umbel.client.settings import read_site_file
from umbel.common.catalog import import_from
from umbel.common.errors import UsageError, WireError
from umbel.common.wire import Instruction, Reply, Status

logger = logging.getLogger(__name__)

_FIXED = ("name", "connection", "state_path", "pooled", "import_path")  # they pick the SuperNode, ledger and code
_SENT = {"join": "its greeting", "train": "an update", "evaluate": "scores", "adapt": "the outcome of adaptation"}


class Site:
    def __init__(self, path: Path) -> None:
        self._path, self.settings = path, read_site_file(path)
        import_from(self.settings.import_path)
        self._host, self._audit = Host(self.settings), Audit(self.settings.state_path, self.settings.name)
        self.resident = False  # whether this process lives on between messages

    def answer(self, instruction: bytes, body: bytes) -> bytes:
        """Nothing leaves under settings that the file no longer has, or without a line in the audit log."""
        try:
            self._follow_file()
        except UsageError as error:
            logger.error("%s answers nothing for now. %s", self.settings.name, error)
            raw, plan = Reply.problem(Status.FAILED, "its site.toml needs attention; its log says why").encode(), None
        else:
            self._host.resident = self.resident
            (raw,) = self._host.answer([Request(self.settings.name, instruction, body)])
            plan = self._host.plan
        read = None
        with contextlib.suppress(WireError):
            read = Instruction.decode(instruction)
        line = self._audit.record(read, plan, raw)
        withheld = line["action"] == "adapt" and not line["figures"]
        if line["status"] == "ok" and not withheld and (what := _SENT.get(line["action"])):
            noise = (" with noise" if line["noised"] else " without noise") * (line["action"] == "train")
            logger.info("Run %s, round %s: sent %s%s (%s).", line["run"], line["round"], what, noise, decimal(len(raw)))
        return raw

    def _follow_file(self) -> None:
        if (settings := read_site_file(self._path)) == self.settings:
            return
        if fixed := [key for key in _FIXED if getattr(settings, key) != getattr(self.settings, key)]:
            raise UsageError(f"{fixed[0]} has changed in {self._path}. Restart the site.")
        self._host.close()
        self.settings, self._host = settings, Host(settings)  # which holds the run's plan against the new terms
        logger.info("%s has changed, and is in force now.", self._path)
