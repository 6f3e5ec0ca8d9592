"""What a strategy records as it goes: bytes sent, who took part, and things that befell sites."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

SERVER = "server"


class Transfer(NamedTuple):
    sender: str
    receiver: str
    bytes: int


class Participation(NamedTuple):
    """An update that the server used."""

    site: str
    local_steps: int | None  # None under privacy
    staleness: int  # server steps since the site last had the model


class Event(NamedTuple):
    round: int
    kind: Literal["joined", "skipped", "refused", "set aside", "unscored", "differs", "waiting"]
    site: str
    detail: str

    def __str__(self) -> str:
        subject = f"{self.site} {self.kind}" if self.site else self.kind
        return f"Round {self.round}: {subject}: {self.detail}"


@dataclass
class RoundRecorder:
    notify: Callable[[Event], None] = lambda event: None
    transfers: list[Transfer] = field(default_factory=list)
    participation: list[Participation] = field(default_factory=list)  # of the latest round

    def take_transfers(self) -> list[Transfer]:
        taken = self.transfers
        self.transfers = []
        return taken
