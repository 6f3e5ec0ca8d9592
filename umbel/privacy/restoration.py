"""What a run that was restored from a backup knows of the rounds that its lost coordinator may have gone on to play."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

_KEY = "restored"


@dataclass(frozen=True)
class Restoration:
    """The record that `umbel restore` leaves in a run's run.json. The ledger may lack releases of such a run.

    Attributes:
        backup: When the backup was made.
        planned: The rounds that the run was set to play at that time.
        reported: The sites that have told their own count of the run's noised releases since the restore.
    """

    backup: str
    planned: int
    reported: tuple[str, ...] = ()

    @classmethod
    def of(cls, status: Mapping[str, Any]) -> Self | None:
        """Return the record in a run's status, or None if the run was never restored."""
        if (saved := status.get(_KEY)) is None:
            return None
        return cls(saved["backup"], saved["planned"], tuple(saved["reported"]))

    def as_status(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}
