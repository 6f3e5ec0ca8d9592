"""A real site: it follows its own file as that changes, and records what it sends."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from umbel.client.environment import Environment
from umbel.client.gate import unrecorded
from umbel.client.policy.approvals import Approvals
from umbel.client.records.audit import Audit
from umbel.client.records.ledger import SiteLedger
from umbel.client.records.operator import DecisionWatch, has_left
from umbel.client.records.store import storage_errors
from umbel.client.request import Request, SiteRequest
from umbel.client.runtime import ClientRuntime
from umbel.client.settings import read_site_file
from umbel.common.config.catalog import import_from
from umbel.common.config.schema import Plan
from umbel.common.errors import UsageError
from umbel.common.failures import Failure
from umbel.common.round import Answer
from umbel.common.storage.files import make_private_folder, remove_leftovers
from umbel.common.storage.trail import TrailError
from umbel.privacy.accounting import filter_epsilon
from umbel.privacy.admission import counted_unit
from umbel.privacy.ledger import LedgerError

logger = logging.getLogger(__name__)

# The keys that pick the SuperNode, the ledger and the code, and so can't change while the site runs.
_FIXED = ("name", "connection", "state_path", "witness_path", "pooled", "import_path")
# What the site's log calls the reply to each action. It says nothing of the others, which tell nothing of the data.
_SENT = {
    "join": "its greeting",
    "rejoin": "its greeting",
    "train": "an update",
    "loss": "its training loss",
    "evaluate": "scores",
    "assess": "scores",
    "score_sums": "the sums behind its scores",
    "score_spreads": "sums for the scores' intervals",
    "subgroup_sizes": "counts of its test patients by subgroup",
    "subgroup_scores": "the sums behind its scores by subgroup",
    "paired_scores": "sums that compare two models",
    "adapt": "the outcome of adaptation",
    "survey": "statistics of its table",
    "table_totals": "totals of its table",
}


class _LeftMeanwhile(Exception):
    """Raised to drop an answer that the site was still working on when its operator took it out of the federation."""


class Site:
    """A real site, which answers the server under the settings in the site.toml at `path`, and logs each reply."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.settings = read_site_file(path)
        self.environment = Environment(self.settings, lambda _: self.ledger(), self._record, self._keep_values)
        import_from(self.settings.import_path)
        self._audit = Audit(self.settings.state_path, self.settings.name)
        self.decisions = DecisionWatch(path, self.settings)
        self._approved: frozenset[str] = frozenset()
        self._ledger: SiteLedger | None = None
        self._writable = True
        self._open_runtime()

    def ledger(self) -> SiteLedger:
        """Return the privacy ledger. The process opens it once, and so remembers its charges if the file is deleted."""
        if self._ledger is None:
            make_private_folder(self.settings.state_path)
            remove_leftovers(self.settings.state_path)
            ledger = SiteLedger(self.settings)
            ledger.adopt()
            self._ledger = ledger
        return self._ledger

    def answer(self, instruction: bytes, body: bytes) -> bytes:
        """Return the reply to an instruction, under the settings that site.toml has now.

        If the reply can't be written to the audit log, the server gets only a failure's code.
        """
        try:
            raw = self._answer(Request(self.settings.name, instruction, body))
        except _LeftMeanwhile:
            return unrecorded(Failure.LEFT)
        except (OSError, TrailError) as error:
            if self._writable:
                message = "%s answers nothing until it can write to its state folder: %s"
                logger.error(message, self.settings.name, error, extra={"code": "state-unwritable"})
            self._writable = False
            return unrecorded(Failure.STORAGE)
        except Exception:  # a stock SuperNode would send the exception's text to the server
            logger.exception("%s failed to answer.", self.settings.name)
            return unrecorded(Failure.OTHER)
        self._writable = True
        return raw

    def adapt(self) -> list[Path]:
        """Run the fine-tuning requests that the site has stored for its operator, and return the results' folders."""
        return self._runtime.adapt_waiting(self.settings.name)

    def _answer(self, message: Request) -> bytes:
        make_private_folder(self.settings.state_path)
        self.decisions.notice()
        if has_left(self.settings.state_path):
            return self._runtime.decline(message, Failure.LEFT)
        self._follow_approvals()
        try:
            self._follow_file()
        except UsageError as error:
            logger.error("%s answers nothing for now. %s", self.settings.name, error)
            return self._runtime.decline(message, Failure.SITE_FILE)
        (raw,) = self._runtime.answer([message])
        return raw

    def _follow_approvals(self) -> None:
        """Let go of the loaded run if an approval has been taken back, so that the run must be admitted again."""
        approved = Approvals(self.settings.state_path).granted_ids()
        if self._approved - approved:
            self._runtime.close()
        self._approved = approved

    def _keep_values(self, request: SiteRequest, raw: bytes) -> None:
        with storage_errors():
            self._audit.keep_values(request, raw)

    def _record(self, request: SiteRequest, answer: Answer, raw: bytes) -> None:
        """Note a reply in the audit log and the site's log, and in the ledger if it breaks the privacy guarantee."""
        if request.query and has_left(self.settings.state_path):
            raise _LeftMeanwhile
        line = self._audit.record(request, answer, raw)
        if line["voids"]:
            with contextlib.suppress(LedgerError):  # whichever ledger is opened next takes it from the audit log
                self.ledger().void(line["voids"], run=line["run"])
        withheld = line["action"] == "adapt" and not line["figures"]
        if line["status"] == "ok" and line["action"] in _SENT and not withheld:
            what = self._in_words(line, request.plan)
            logger.info("Run %s, round %s: sent %s (%s).", line["run"], line["round"], what, decimal(line["bytes"]))

    def _in_words(self, line: dict[str, Any], plan: Plan | None) -> str:
        """Return a phrase for the operator's log on what a reply sent, such as "a masked update without noise"."""
        if line["action"] != "train":
            return f"{_SENT[line['action']]}, masked" if line["masked"] else _SENT[line["action"]]
        what = "a masked update" if line["masked"] else "an update"
        if not line["noised"]:
            return f"{what} without noise"
        ledger = self.ledger()
        unit = counted_unit(self.settings.policy, plan)
        total = filter_epsilon(ledger.enforced(unit), delta=self.settings.policy.delta)
        void = ", though void" if ledger.void_for(unit) else ""
        return f"{what} with noise, which brings its total to epsilon {total:.3g}{void}"

    def _open_runtime(self) -> None:
        self._runtime = ClientRuntime(self.settings, self.environment)
        if closed := self.settings.policy.why_closed:
            logger.warning("%s.", closed)
        for warning in self.settings.policy.warnings():
            logger.warning("%s", warning)

    def _follow_file(self) -> None:
        """Put any edit of site.toml into force, or raise `UsageError` if it can't be."""
        if (settings := read_site_file(self._path)) == self.settings:
            return
        if fixed := [key for key in _FIXED if getattr(settings, key) != getattr(self.settings, key)]:
            raise UsageError(f"{fixed[0]} has changed in {self._path}. Restart the site.", code="needs-restart")
        if self._ledger:
            self._ledger.follow(settings)
        self._runtime.close()
        self.settings = settings
        self._open_runtime()  # so that the run's plan is checked against the new policy
        logger.info("%s has changed, and is in force now.", self._path)
