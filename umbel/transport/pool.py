"""What the engines with worker processes share: assigning instructions to workers, and taking the replies back."""

import heapq
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from umbel.client.request import Request
from umbel.common.partial_sum import SiteReply
from umbel.common.wire.frames import Action, kind_of
from umbel.tasks.splits.on_demand import OnDemandSites
from umbel.transport.base import Incoming
from umbel.transport.simulated import SimulatedTransport

BATCH_BYTES = 64 << 20  # the most bytes of uncompressed updates that one worker is asked for at once
# How many batches for each worker may start past the oldest unfinished batch. The server uses replies in order, so this
# bounds how many replies it must buffer.
_BATCHES_AHEAD = 2
_USE_THE_MODEL = (Action.TRAIN, Action.EVALUATE, Action.ASSESS, Action.ADAPT)


class Answers(NamedTuple):
    """Some of one worker's replies, in the order of its requests.

    With its last reply come the `sums` of its updates before and after compression, for measuring compression error.
    """

    worker: int
    replies: list[SiteReply]
    sums: bytes


class PooledTransport(SimulatedTransport):
    """The base of transports that share simulated sites among workers. A subclass implements `_start` and `_await`.

    As in the `local` engine, `receive` waits for every reply, so no site is late by the wall clock. The batches of work
    depend only on the instructions, and never on which worker is idle, so a run can be repeated exactly.

    Args:
        costs: Each site's work in a round, in any unit. Sites on demand all count the same.
        workers: The number of workers.
        model_bytes: The size of one uncompressed update.
    """

    def __init__(self, costs: Mapping[str, int], *, workers: int, model_bytes: int) -> None:
        super().__init__(costs)
        # The size of a site on demand is known only by loading its data, which is the worker's job.
        self._costs = {} if isinstance(costs, OnDemandSites) else costs
        self._count = workers
        self._most = max(1, BATCH_BYTES // model_bytes)

    def receive(self, ids: Sequence[str]) -> Iterator[Incoming]:
        batches = deque(enumerate(self._batches([key for key in ids if key in self.waiting])))
        idle = list(range(self._count))
        busy = dict[int, tuple[int, deque[str]]]()  # by worker, oldest first: the batch's number and unanswered ids
        replies = list[Incoming]()
        while True:
            while batches and idle:
                oldest, _ = next(iter(busy.values()), batches[0])
                if batches[0][0] >= oldest + _BATCHES_AHEAD * self._count:
                    break
                worker = idle.pop()
                busy[worker] = batches.popleft()
                self._start(worker, [self.waiting[key] for key in busy[worker][1]])
            yield from replies
            if not busy:
                return
            replies = []
            for worker, answers, sums in self._await(busy):
                _, unanswered = busy[worker]
                replies += [self.answered(unanswered.popleft(), *each) for each in answers]
                self.probe.merge(sums)
                if not unanswered:
                    del busy[worker]
                    idle.append(worker)

    @abstractmethod
    def _start(self, worker: int, requests: list[Request]) -> None:
        """Give a batch of requests to an idle worker."""

    @abstractmethod
    def _await(self, workers: Iterable[int]) -> Iterable[Answers]:
        """Wait until one of these busy workers has sent something, and return any replies that have come."""

    def _batches(self, ids: list[str]) -> Iterator[deque[str]]:
        are_large = any(kind_of(self.waiting[key].instruction) in _USE_THE_MODEL for key in ids)
        most = self._most if are_large else max(1, len(ids))
        for first in range(0, len(ids), self._count * most):
            part = ids[first : first + self._count * most]
            costs = [self._costs.get(self.waiting[key].site, 1) for key in part]
            yield from (deque(part[index] for index in batch) for batch in assign_evenly(costs, self._count, most))


def assign_evenly(costs: Sequence[int], count: int, most: int) -> list[list[int]]:
    """Split the indices of `costs` into up to `count` batches of up to `most` indices, with nearly equal total costs.

    The most expensive item that is left always goes to the batch with the lowest total so far.
    """
    batches: list[list[int]] = [[] for _ in range(count)]
    totals = [(0, number) for number in range(count)]  # a heap of the batches that have room
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        total, number = heapq.heappop(totals)
        batches[number].append(index)
        if len(batches[number]) < most:
            heapq.heappush(totals, (total + max(1, costs[index]), number))
    return sorted(sorted(batch) for batch in batches if batch)
