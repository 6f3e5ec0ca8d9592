"""What the simulated Grids share: the nodes, and the messages that wait for them."""

import itertools
import time
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from umbel.client.runtime import Request
from umbel.common.wire.clock import Clock, WallClock
from umbel.simulation.probe import MeanProbe
from umbel.transport.flower.internals import FIRST_NODE_ID, NodeInfo, Run, set_message_id
from umbel.transport.flower.messages import unwrap, wrap


class SimulatedGrid(Grid):
    """A Grid with a node for each site. A subclass writes `pull_messages`, which is where the sites' work is done."""

    def __init__(self, sites: Iterable[str]) -> None:
        self._sites = dict(enumerate(sites, FIRST_NODE_ID))
        self._nodes = tuple(NodeInfo(node_id=node, name=name) for node, name in self._sites.items())
        self._run = Run.create_empty(1)
        self._counter = itertools.count(1)
        self._waiting: dict[str, Message] = {}
        self._latest: dict[int, str] = {}
        self.probe = MeanProbe()
        self.clock: Clock = WallClock()
        self.steps: dict[str, int] = {}  # by message id: the local steps that a QuAFL site has had time for

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return self._sites.keys()

    def get_nodes(self) -> Iterable[NodeInfo]:
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            node = message.metadata.dst_node_id
            message_id = str(next(self._counter))
            set_message_id(message, message_id)
            self._waiting.pop(self._latest.get(node, ""), None)  # one that missed its deadline
            self._waiting[message_id] = message
            self._latest[node] = message_id
            ids.append(message_id)
        return ids

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        end = time.monotonic() + (timeout or float("inf"))
        replies: dict[str, Message | None] = dict.fromkeys(self.push_messages(messages))
        while (missing := [key for key, reply in replies.items() if reply is None]) and time.monotonic() < end:
            replies |= {reply.metadata.reply_to_message_id: reply for reply in self.pull_messages(missing)}
        return [reply for reply in replies.values() if reply]

    def _request(self, message: Message) -> Request:
        instruction, body = unwrap(message, 2)
        steps = self.steps.pop(message.metadata.message_id, 0)
        return Request(self._sites[message.metadata.dst_node_id], instruction, body, steps)

    def _reply(self, message: Message, raw: bytes) -> Message:
        self._waiting.pop(message.metadata.message_id, None)
        return Message(wrap([raw]), reply_to=message)
