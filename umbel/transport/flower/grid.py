"""The transport to real sites, over the `Grid`: the object with which Flower lets a ServerApp message its nodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from flwr.app import Array, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from umbel.common.errors import Outage
from umbel.common.wire.frames import Action, printable
from umbel.transport.base import Incoming, Node, Outgoing, Transport
from umbel.transport.flower.messages import as_array, frames_of, wrap
from umbel.transport.flower.patience import be_patient

_NO_LIMIT = 365 * 86_400  # seconds for a message with no deadline, which Flower would otherwise drop after 12 hours
_LOST = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)
_MESSAGE_TYPES = {Action.TRAIN: "train", Action.ADAPT: "train", Action.EVALUATE: "evaluate", Action.ASSESS: "evaluate"}


class FlowerTransport(Transport):
    """Sends instructions to the sites as Flower messages through a SuperLink, and fetches the replies.

    A request that the SuperLink fails raises `Outage`, after which `umbel serve` restarts the run from its checkpoint.

    Args:
        grid: The `Grid` that Flower passed to the ServerApp's main function.
    """

    holds_replies = True

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self._grid = grid
        if hasattr(type(grid), "_runtime_client"):  # the Grid of Flower's own simulation runtime has no client
            be_patient(cast(Any, grid)._runtime_client)

    def nodes(self) -> list[Node]:
        with _as_outage():
            return [Node(each.node_id, each.name, each.last_activated_at) for each in self._grid.get_nodes()]

    def send(self, messages: Sequence[Outgoing]) -> list[str]:
        if not messages:
            return []
        # Sites that get the same body share one array, so that Flower hashes a large model only once.
        bodies = {id(each.body): as_array(each.body) for each in messages}
        addressed = [_flower_message(each, bodies[id(each.body)]) for each in messages]
        with _as_outage():
            ids = [message_id or "" for message_id in self._grid.push_messages(addressed)]
        if len(ids) != len(messages):
            raise Outage("The SuperLink didn't take the round's messages. Its log says why.", code="superlink-failed")
        return ids

    def receive(self, ids: Sequence[str]) -> list[Incoming]:
        with _as_outage():
            return [_incoming(message) for message in self._grid.pull_messages(ids)]


def _flower_message(outgoing: Outgoing, body: Array) -> Message:
    """Return the Flower message that carries an instruction and its `body` to the instruction's node."""
    instruction = outgoing.instruction
    return Message(
        wrap([instruction.encode(), body]),
        outgoing.node,
        _MESSAGE_TYPES.get(instruction.action, "query"),
        ttl=outgoing.lifetime or _NO_LIMIT,
        group_id=str(instruction.round),
    )


def _incoming(message: Message) -> Incoming:
    """Return the site's reply that a Flower message carries, or the reason why the message carries none."""
    answered = message.metadata.reply_to_message_id
    if message.has_error():
        reason = f"Flower reports: {printable(message.error.reason or '')}"
        return Incoming(answered, error=reason, lost=message.error.code in _LOST)
    frames = frames_of(message)
    if len(frames) != 1:
        return Incoming(answered, error="its reply can't be read: it is not an Umbel message")
    return Incoming(answered, frames[0])


@contextmanager
def _as_outage() -> Iterator[None]:
    """Turn any exception from a request to the SuperLink into an `Outage`, which tells that a restart may help."""
    try:
        yield
    except Exception as error:
        raise Outage(f"The SuperLink failed a request: {error!r:.300}", code="superlink-failed") from None
