"""The interface between the server and whatever carries its instructions to the sites."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from umbel.common.wire.clock import Clock, WallClock
from umbel.common.wire.frames import Instruction


class Node(NamedTuple):
    """A process, or a simulated one, that answers for a site.

    Attributes:
        id: Its address.
        name: The name under which its key is registered. It is empty where nodes have no keys.
        connected_at: When it last connected, which changes if it restarts. It is empty for a simulated node.
    """

    id: int
    name: str
    connected_at: str = ""


class Outgoing(NamedTuple):
    """An instruction on its way to a node. After `lifetime` seconds, if that is set, the node may drop it."""

    node: int
    instruction: Instruction
    body: bytes
    lifetime: float | None = None


class Incoming(NamedTuple):
    """What has come back for one instruction.

    Attributes:
        id: The id that `Transport.send` gave the instruction.
        reply: The site's encoded reply. It is empty if there is an `error`.
        error: Why the transport has no reply to deliver.
        lost: Whether the instruction or its reply went missing on the way, so that it is worth sending again.
    """

    id: str
    reply: bytes = b""
    error: str = ""
    lost: bool = False


class Transport(ABC):
    """Carries instructions to the sites and their replies back. Nothing above it knows of processes, Ray or Flower.

    Attributes:
        clock: The time by which the server waits for replies, which is virtual in a simulation with `[speed]`.
        holds_replies: Whether replies wait outside this process until they are asked for, as at a SuperLink.
    """

    holds_replies = False

    def __init__(self) -> None:
        self.clock: Clock = WallClock()

    @abstractmethod
    def nodes(self) -> Sequence[Node]:
        """Return the nodes that are connected. If they never change, return the same tuple every time."""

    @abstractmethod
    def send(self, messages: Sequence[Outgoing]) -> list[str]:
        """Send the messages, and return an id for each. The id is empty if the message's node has left."""

    @abstractmethod
    def receive(self, ids: Sequence[str]) -> Iterable[Incoming]:
        """Return the replies that have come for these messages. A simulation makes each one as it is asked for."""
