"""What the engines with workers share: dealing the sites' messages out, and taking the replies back."""

import heapq
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from flwr.app import Message

from umbel.client.host import Request
from umbel.simulation.grid import SimulatedGrid

HAND_BYTES = 64 << 20  # of dense updates that one worker is asked for at once
WAIT_SECONDS = 0.5  # longer than the caller's polling interval, so that it never sleeps while a reply is ready


class Answers(NamedTuple):
    """A worker's next replies, in the order of its requests."""

    worker: int
    replies: list[bytes]
    sums: bytes  # its probe's, with the last of them


class PooledGrid(SimulatedGrid):
    """A subclass writes `_start` and `_await`.

    Which sites share a hand follows from the messages alone, never from who is idle, so a run repeats its stacks.
    """

    def __init__(self, costs: Mapping[str, int], *, workers: int, model_bytes: int) -> None:
        """`costs` has each site's work in a round, in any unit."""
        super().__init__(costs)
        self._costs, self._count, self._most = costs, workers, max(1, HAND_BYTES // model_bytes)
        self._idle = list(range(workers))
        self._hands: deque[list[Message]] = deque()  # dealt, and waiting for a worker
        self._busy: dict[int, deque[Message]] = {}
        self._occupied: set[int] = set()  # like a SuperNode, a site handles one message at a time

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        wanted, end = dict.fromkeys(message_ids), time.monotonic() + WAIT_SECONDS
        undealt = deque(self._waiting[key] for key in wanted if key in self._waiting)
        # Joining is quick, and its caller polls only once a round, so a pull waits for all of that.
        joining = bool(undealt) and undealt[0].metadata.message_type == "query"
        self._dispatch(undealt, joining)
        while self._busy and (joining or time.monotonic() < end):
            for answers in self._await():
                replies = self._finish(answers)
                self._dispatch(undealt, joining)
                yield from (reply for reply in replies if reply.metadata.reply_to_message_id in wanted)

    @abstractmethod
    def _start(self, worker: int, requests: list[Request]) -> None: ...

    @abstractmethod
    def _await(self) -> Iterable[Answers]:
        """What has come, or comes within `WAIT_SECONDS`."""

    def _dispatch(self, undealt: deque[Message], joining: bool) -> None:
        while self._idle and (self._hands or self._deal(undealt, len(undealt) if joining else self._most)):
            worker, hand = self._idle.pop(), self._hands.popleft()
            self._busy[worker] = deque(hand)
            self._start(worker, [self._request(message) for message in hand])

    def _deal(self, undealt: deque[Message], most: int) -> bool:
        messages: list[Message] = []
        while undealt and len(messages) < self._count * most:
            message = undealt.popleft()
            if message.metadata.dst_node_id not in self._occupied and message.metadata.message_id in self._waiting:
                self._occupied.add(message.metadata.dst_node_id)
                messages.append(message)
        costs = [self._costs[self._sites[message.metadata.dst_node_id]] for message in messages]
        self._hands += ([messages[index] for index in hand] for hand in deal(costs, self._count, most))
        return bool(messages)

    def _finish(self, answers: Answers) -> list[Message]:
        hand = self._busy[answers.worker]
        messages = [hand.popleft() for _ in answers.replies]
        self._occupied -= {message.metadata.dst_node_id for message in messages}
        self.probe.merge(answers.sums)
        if not hand:
            del self._busy[answers.worker]
            self._idle.append(answers.worker)
        return list(map(self._reply, messages, answers.replies))


def deal(costs: Sequence[int], count: int, most: int) -> list[list[int]]:
    """Up to `count` hands of up to `most` indices, with near-equal totals. The dearest goes first, to the lightest."""
    hands: list[list[int]] = [[] for _ in range(count)]
    totals = [(0, number) for number in range(count)]  # a heap of the hands that have room
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        total, number = heapq.heappop(totals)
        hands[number].append(index)
        if len(hands[number]) < most:
            heapq.heappush(totals, (total + max(1, costs[index]), number))
    return sorted(sorted(hand) for hand in hands if hand)
