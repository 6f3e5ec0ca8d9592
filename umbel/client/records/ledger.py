"""A real site's ledger of the privacy budget that it has spent, which notices if it is deleted or rolled back."""

import json
import logging
from pathlib import Path
from typing import Any

from umbel.client.records.audit import Audit
from umbel.client.settings import SiteSettings
from umbel.common.storage.files import write_atomic
from umbel.privacy.ledger import Ledger, LedgerError, Void

logger = logging.getLogger(__name__)


class SiteLedger(Ledger):
    """A privacy ledger that notices when it has been deleted or replaced by an older copy.

    It keeps its length and hash in a witness file outside the state folder, and also compares itself with the audit
    log. Opening the ledger changes nothing on the disk. Call `adopt` before the first charge.
    """

    def __init__(self, settings: SiteSettings) -> None:
        self._witness_path = settings.witness_path
        self._has_budget = settings.policy.epsilon is not None
        # Both records are read first, since a running site may charge the ledger meanwhile.
        witness = _read_witness(settings.witness_path)
        audit = Audit(settings.state_path, settings.name if settings.pooled else None)
        sent, voids = audit.history()
        super().__init__(settings.ledger_path(settings.name))
        self._unrecorded = {reason: run for reason, run in voids.items() if reason not in self.voids}
        evidence = None
        if witness and not self.continues(witness):
            evidence = settings.witness_path
        elif Void.LOST not in self.voids and any(self.spent(run=run).total() < count for run, count in sent.items()):
            evidence = audit.path
        self._loss = evidence and f"The privacy ledger {self.path} is lost or out of date: {evidence} shows more."
        if self._loss and self._has_budget:
            raise LedgerError(
                f"{self._loss} Restore the state folder, or set state_path and pooled as they were: the count never "
                "starts again from zero. If there is no copy, start the site once without policy.epsilon, which "
                "voids its total for good. A site with other data takes a folder of its own.",
                code="ledger-lost",
            )
        if self._loss:
            self._unrecorded[Void.LOST] = ""

    def reasons_void(self, unit: str) -> list[str]:
        """Return the reasons, in words, why the total epsilon for this privacy unit is no longer a valid bound."""
        return [Void.explain(reason) for reason in dict.fromkeys([*self.void_for(unit), *self._unrecorded])]

    def adopt(self) -> None:
        """Make the opened privacy ledger ready for charges, by saving the results of the checks made on opening it.

        If entries were lost, or the audit log shows a reply that broke the privacy guarantee, the total epsilon is
        marked as invalid. The ledger's length and hash then go to a separate file, so that a later rollback shows.
        """
        if self._loss:
            logger.warning("%s The site goes on, but its total is void.", self._loss, extra={"code": "ledger-lost"})
        for reason, run in self._unrecorded.items():
            self.void(reason, run=run)
        with self.locked():
            self._write_witness(self.head())

    def follow(self, settings: SiteSettings) -> None:
        """Apply edited site settings to the privacy ledger, since they may add a budget (`policy.epsilon`).

        With a budget, raise if the separate file that reveals a rollback of the ledger can't be written.
        """
        if settings.policy.epsilon is not None and not self._has_budget:
            self._has_budget = True
            self._witness_path = settings.witness_path
        if self._has_budget:
            self._write_witness(self.head())

    def _write_head(self, head: dict[str, Any]) -> None:
        super()._write_head(head)
        self._write_witness(head)

    def _write_witness(self, head: dict[str, Any]) -> None:
        if self._witness_path is None:
            return
        try:
            write_atomic(self._witness_path, json.dumps(head).encode())
        except OSError as error:
            problem = (
                f"{self._witness_path} can't be written ({error.strerror}), so the loss of the privacy ledger would "
                "go unnoticed. Set witness_path to a file outside the state folder."
            )
            if self._has_budget:
                raise LedgerError(problem, code="witness-unwritable") from None
            logger.warning("%s", problem)
            self._witness_path = None


def _read_witness(path: Path | None) -> dict[str, Any] | None:
    if path is None or not path.exists():
        return None
    try:
        head = json.loads(path.read_bytes())
        return {"bytes": int(head["bytes"]), "sha256": head["sha256"], "void": dict(head.get("void", {}))}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LedgerError(f"The ledger's witness {path} is damaged ({error!r}). Restore it from a copy.") from None
