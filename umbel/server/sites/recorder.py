"""What a strategy records as it goes: bytes sent, who took part, and what happened to sites."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

logger = logging.getLogger(__name__)

SERVER = "server"


class Transfer(NamedTuple):
    """The size of one message between the server and a site."""

    sender: str
    receiver: str
    bytes: int


class Participation(NamedTuple):
    """One update that the server used, as a row of participation.csv."""

    site: str
    local_steps: int | None  # None under privacy or secure aggregation
    staleness: int  # server steps since the site last had the model


class Event(NamedTuple):
    """Something that happened to a site or to the run in a round, such as a site's joining or refusing."""

    round: int  # 0 before the first
    kind: Literal[
        "joined",
        "skipped",
        "refused",
        "revoked",
        "declined",
        "set aside",
        "unscored",
        "differs",
        "waiting",
        "reset",
        "empty",
        "wrapped",
        "undelivered",
        "secured",
    ]
    site: str
    detail: str

    def __str__(self) -> str:
        subject = f"{self.site} {self.kind}" if self.site else self.kind
        when = f"Round {self.round}" if self.round else "Before round 1"
        return f"{when}: {subject}: {self.detail}"


def log_event(event: Event) -> None:
    extra = {"code": event.kind.replace(" ", "-")}
    logger.log(logging.INFO if event.kind == "joined" else logging.WARNING, "%s", event, extra=extra)


@dataclass
class RoundRecorder:
    """Collects a round's message sizes and participating sites for the logs, and passes events to `notify`."""

    notify: Callable[[Event], None] = lambda event: None
    transfers: list[Transfer] = field(default_factory=list)
    participation: list[Participation] = field(default_factory=list)  # of the latest round
    versions: dict[str, str] = field(default_factory=dict)  # the version of Umbel at each real site
    _seen: set[object] = field(default_factory=set)

    def notify_once(self, event: Event) -> None:
        """Pass an event to `notify`, unless one with the same kind, site and detail has been passed before."""
        if event[1:] not in self._seen:
            self._seen.add(event[1:])
            self.notify(event)

    def take_transfers(self) -> list[Transfer]:
        """Return the sender, receiver and size of each message recorded since the last call, and clear that record."""
        taken = self.transfers
        self.transfers = []
        return taken
