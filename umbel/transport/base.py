"""The interface between the server and whatever carries its instructions to the sites."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from umbel.common.partial_sum import Summed
from umbel.common.storage.notices import Admissions
from umbel.common.wire.clock import Clock, WallClock
from umbel.common.wire.frames import Instruction


class Node(NamedTuple):
    """A connected process that answers for one site: a Flower SuperNode, or its stand-in in a simulation.

    Attributes:
        id: The node's address in the transport.
        name: The site's name, as registered with the node's key. It is empty if nodes don't authenticate.
        connected_at: When the node last connected, so a restart changes it. It is empty for a simulated node.
    """

    id: int
    name: str
    connected_at: str = ""


class Outgoing(NamedTuple):
    """An instruction on its way to a node.

    Attributes:
        lifetime: The seconds after which the node may drop the instruction, if there is a limit.
        summed: Whether the server can do with a sum of several sites' updates. Only a simulation makes one.
    """

    node: int
    instruction: Instruction
    body: bytes
    lifetime: float | None = None
    summed: bool = False


class Incoming(NamedTuple):
    """A site's reply to one instruction, or the transport's error in place of the reply.

    Attributes:
        id: The id that `Transport.send` gave the instruction.
        reply: The site's encoded reply. It is empty if there is an `error`.
        error: Why the transport has no reply to deliver.
        lost: Whether the instruction or its reply went missing on the way, so that it is worth sending again.
        summed: What stands for the update, if a simulation has put that into a partial sum.
    """

    id: str
    reply: bytes = b""
    error: str = ""
    lost: bool = False
    summed: Summed | None = None

    @property
    def size(self) -> int:
        """The bytes that the reply takes on the wire, with its update."""
        return len(self.reply) + (self.summed.omitted if self.summed else 0)


class Transport(ABC):
    """Carries the server's messages to the sites and their replies back, whether in processes, on Ray or by Flower.

    Attributes:
        clock: The time by which the server waits for replies, which is virtual in a simulation with `[speed]`.
        holds_replies: Whether replies wait outside this process until they are asked for, as at a SuperLink.
    """

    holds_replies = False

    def __init__(self) -> None:
        self.clock: Clock = WallClock()

    def admissions(self) -> Admissions:
        """Return the sites that the coordinator admits and those that it has revoked, as far as they are known."""
        return Admissions()

    @abstractmethod
    def nodes(self) -> Sequence[Node]:
        """Return the nodes that are connected. If they never change, return the same tuple every time."""

    @abstractmethod
    def send(self, messages: Sequence[Outgoing]) -> list[str]:
        """Send the messages, and return an id for each. The id is empty if the message's node has left."""

    @abstractmethod
    def receive(self, ids: Sequence[str]) -> Iterable[Incoming]:
        """Return the replies that have arrived for these message ids. A simulation computes them on demand here."""
