"""What the engines with workers share: dealing the sites' messages out, and taking the replies back."""

import heapq
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from flwr.app import Message

from umbel.client.runtime import Request
from umbel.transport.simulated import SimulatedGrid

HAND_BYTES = 64 << 20  # of dense updates that one worker is asked for at once
_DEALS_AHEAD = 2  # of the earliest open hand, since the server holds later replies until it has that one's


class Answers(NamedTuple):
    """A worker's next replies, in the order of its requests."""

    worker: int
    replies: list[bytes]
    sums: bytes  # its probe's, with the last of them


class PooledGrid(SimulatedGrid):
    """A subclass writes `_start` and `_await`.

    As in the `local` engine, a pull waits for every reply, so no site is late by the wall clock. Which sites share a
    hand follows from the messages alone, never from who is idle, so a run repeats its stacks.
    """

    def __init__(self, costs: Mapping[str, int], *, workers: int, model_bytes: int) -> None:
        """Deal to `workers` by `costs`, which has each site's work in a round, in any unit."""
        super().__init__(costs)
        self._costs = costs
        self._count = workers
        self._most = max(1, HAND_BYTES // model_bytes)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        hands = deque(enumerate(self._hands([self._waiting[key] for key in message_ids if key in self._waiting])))
        idle = list(range(self._count))
        busy = dict[int, tuple[int, deque[Message]]]()
        replies = list[Message]()
        while True:
            # `busy` is in the order of the hands.
            while hands and idle and hands[0][0] < next(iter(busy.values()), hands[0])[0] + _DEALS_AHEAD * self._count:
                worker = idle.pop()
                number, hand = hands.popleft()
                busy[worker] = number, hand
                self._start(worker, list(map(self._request, hand)))
            yield from replies
            if not busy:
                return
            replies = []
            for worker, raws, sums in self._await(busy):
                _, hand = busy[worker]
                replies += [self._reply(hand.popleft(), raw) for raw in raws]
                self.probe.merge(sums)
                if not hand:
                    del busy[worker]
                    idle.append(worker)

    @abstractmethod
    def _start(self, worker: int, requests: list[Request]) -> None: ...

    @abstractmethod
    def _await(self, workers: Iterable[int]) -> Iterable[Answers]:
        """Wait until one of these has something to say."""

    def _hands(self, messages: list[Message]) -> Iterator[deque[Message]]:
        joining = all(message.metadata.message_type == "query" for message in messages)  # their replies are tiny
        most = max(1, len(messages)) if joining else self._most
        for first in range(0, len(messages), self._count * most):
            part = messages[first : first + self._count * most]
            costs = [self._costs[self._sites[message.metadata.dst_node_id]] for message in part]
            yield from (deque(part[index] for index in hand) for hand in deal(costs, self._count, most))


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
