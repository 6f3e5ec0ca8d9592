"""The studies that a site's operator has approved, and those that await it."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from umbel.common.config.plans import read_plan, study_of
from umbel.common.config.schema import Plan
from umbel.common.errors import UmbelError, UsageError
from umbel.common.storage.files import make_folder, write_atomic
from umbel.common.storage.migrations.sites import upgrade_approval
from umbel.common.storage.trail import open_trail

logger = logging.getLogger(__name__)

APPROVAL_FORMAT = 2
_MOST_PENDING = 20  # so that a server can't fill the disk with requests


class Unapproved(UmbelError):
    """Raised for a study that the site's operator has not approved yet."""


class Study(NamedTuple):
    """What an operator approves: a plan, and the columns that it reads at this site."""

    plan: Plan
    columns: list[str] | None  # None where the approval names none

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = upgrade_approval(path.read_bytes())
            if stored["format"] > APPROVAL_FORMAT:
                raise UsageError(f"{path} is from a newer Umbel. Upgrade Umbel to open it.", code="newer-format")
            return cls(read_plan(stored["plan"].encode()), stored["columns"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{path} is damaged ({error!r}). Restore it from a copy, or delete it.", code="damaged-file"
            ) from None

    def covers(self, other: "Study") -> bool:
        """Return whether approving this study also approves `other`: the same settings, columns and categories."""
        same_inputs = None in (self.categories, other.categories) or self.categories == other.categories
        return same_inputs and self.columns in (None, other.columns) and study_of(self.plan) == study_of(other.plan)

    @property
    def categories(self) -> dict[str, Any] | None:
        """Each column's categories in the plan's preprocessing, or None if the plan has no statistics yet."""
        statistics = self.plan.task.options.get("statistics")
        if self.columns is None or statistics is None:  # a task of another kind may have a key of that name
            return None
        return {each["name"]: each.get("categories") for each in statistics}

    def encode(self) -> bytes:
        stored = {"format": APPROVAL_FORMAT, "plan": self.plan.model_dump_json(), "columns": self.columns}
        return json.dumps(stored).encode()


class Approvals:
    """The pending and granted approvals in a site's `state` folder.

    One approval covers a study's statistics, training and scores. A change of any setting or column needs a new one.
    """

    def __init__(self, state: Path) -> None:
        self._state = state
        self._pending = state / "approvals" / "pending"
        self._granted = state / "approvals" / "granted"

    def require(self, plan: Plan, columns: Sequence[str] | None) -> None:
        """Raise `Unapproved`, and keep the request for the operator, unless the study has been approved."""
        study = Study(plan, None if columns is None else list(columns))
        for path in _files(self._granted):
            if (approved := Study.read(path)).covers(study):
                if approved.categories is None and study.categories is not None:
                    # From its first run on, the approval is for these categories. Others could probe for rare values.
                    write_atomic(path, study.encode())
                return
        if not any(request.covers(study) for request in self.pending().values()):
            for oldest in _files(self._pending)[: 1 - _MOST_PENDING]:
                oldest.unlink()
            content = study.encode()
            write_atomic(self._pending / f"{hashlib.sha256(content).hexdigest()[:32]}.json", content)
            logger.warning("A study awaits approval. `umbel site --pending` shows what it would send and cost.")
        raise Unapproved

    def pending(self) -> dict[str, Study]:
        """Return the studies that await approval, by their ids."""
        return {path.stem: Study.read(path) for path in _files(self._pending)}

    def granted(self) -> dict[str, Study]:
        """Return the approved studies, by their ids."""
        return {path.stem: Study.read(path) for path in _files(self._granted)}

    def granted_ids(self) -> frozenset[str]:
        return frozenset(path.stem for path in self._granted.glob("[!.]*.json"))

    def grant(self, request: str) -> None:
        """Approve a pending study, once the audit trail says so."""
        if (study := self.pending().get(request)) is None:
            problem = f"--approve {request!r}: no such run awaits approval. `umbel site --pending` lists them."
            raise UsageError(problem, code="not-pending")
        with open_trail(self._state) as trail:
            make_folder(self._granted)
            trail.add("approve", request, run=study.plan.run, task=study.plan.task.name, columns=study.columns)
            (self._pending / f"{request}.json").rename(self._granted / f"{request}.json")

    def take_back(self, request: str) -> None:
        """Delete an approval, once the audit trail says so. The study's next request awaits approval again."""
        if request not in self.granted_ids():
            problem = f"--unapprove {request!r}: no such study is approved. `umbel site --approved` lists them."
            raise UsageError(problem, code="not-approved")
        with open_trail(self._state) as trail:
            trail.add("unapprove", request)
            (self._granted / f"{request}.json").unlink()


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime)
