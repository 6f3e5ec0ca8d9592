"""The base of the simulation engines' transports, and the simplest of those engines, `local`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from umbel.client.request import Request
from umbel.common.lazy import LazySequence
from umbel.common.partial_sum import Summed
from umbel.tasks.context import Loaded
from umbel.tasks.splits.on_demand import OnDemandSites
from umbel.transport.base import Incoming, Node, Outgoing, Transport
from umbel.transport.probe import MeanProbe
from umbel.transport.worker import WorkerConfig


class SimulatedTransport(Transport):
    """The base of transports to simulated sites, which queues the server's messages until their replies are fetched.

    A subclass implements `receive` to do the sites' work.

    Attributes:
        probe: Measures how well compression keeps the mean of a round's updates.
        waiting: The instructions that have no reply yet, by their ids.
    """

    def __init__(self, sites: Iterable[str]) -> None:
        super().__init__()
        if isinstance(sites, OnDemandSites):
            self._nodes: Sequence[Node] = LazySequence(len(sites), lambda number: Node(number, sites.names[number]))
        else:
            self._nodes = tuple(Node(number, name) for number, name in enumerate(sites))
        self._counter = itertools.count(1)
        self._latest: dict[str, str] = {}  # the id of each site's instruction that has no reply yet
        self.waiting: dict[str, Request] = {}
        self.probe = MeanProbe()

    def nodes(self) -> Sequence[Node]:
        return self._nodes

    def send(self, messages: Sequence[Outgoing]) -> list[str]:
        ids = []
        for node, instruction, body, _, summed in messages:
            message_id = str(next(self._counter))
            site = self._nodes[node].name
            self.waiting.pop(self._latest.get(site, ""), None)  # an instruction that has missed its deadline
            self.waiting[message_id] = Request(site, instruction.encode(), body, summed=summed)
            self._latest[site] = message_id
            ids.append(message_id)
        return ids

    def answered(self, message_id: str, reply: bytes, summed: Summed | None = None) -> Incoming:
        """Mark the server's message as answered, and return the site's `reply` wrapped for delivery to the server."""
        if request := self.waiting.pop(message_id, None):
            self._latest.pop(request.site, None)
        return Incoming(message_id, reply, summed=summed)


class LocalTransport(SimulatedTransport):
    """Runs simulated sites in this process, each when its reply is fetched, so one update at a time is in memory."""

    def __init__(self, sites: Iterable[str], setup: WorkerConfig, loaded: Loaded) -> None:
        super().__init__(sites)
        self._runtime = setup.runtime(self.probe, loaded)

    def close(self) -> None:
        self._runtime.close()

    def receive(self, ids: Sequence[str]) -> Iterator[Incoming]:
        ids = [key for key in ids if key in self.waiting]
        replies = self._runtime.answer_together([self.waiting[key] for key in ids])
        # A loop's variable, or zip, would keep each reply alive while the next site trains.
        return map(lambda reply, key: self.answered(key, *reply), replies, ids)
