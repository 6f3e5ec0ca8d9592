"""Sending instructions over a transport and waiting for the replies, with deadlines and resending."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from umbel.common.errors import WireError
from umbel.common.round import Member, Query, Question
from umbel.common.wire.frames import Instruction, Reply, Status, kind_of
from umbel.server.sites.recorder import SERVER, Event, RoundRecorder, Transfer
from umbel.transport.base import Incoming, Outgoing, Transport

LATE = "it didn't answer in time"
REVOKED = "the coordinator has revoked its key"
_RESTART_CHECK_SECONDS = 2
_FIRST_NOTICE_SECONDS = 30  # until the log says whom the server waits for; each later notice comes after twice the time
_RESENDS = 3
_NAMED = 10


@dataclass(eq=False)
class Call:
    """One instruction to one site, from the moment that it is sent until its reply. It has all that a resend needs."""

    member: Member
    query: Query
    instruction: Instruction
    question: Question
    asked_at: float
    resends: int = 0  # how often it was sent again because the transport had lost it
    summed: bool = False  # whether a simulation may put the site's update into a partial sum

    @property
    def site(self) -> str:
        return self.member.name


def open_reply(incoming: Incoming) -> Reply:
    """Decode a site's reply. An error of the transport, or bytes that can't be read, count as the site's failure."""
    if incoming.error:
        return Reply.problem(Status.FAILED, incoming.error)
    try:
        reply = Reply.decode(incoming.reply)
    except WireError as error:
        return Reply.problem(Status.FAILED, f"its reply can't be read: {error}")
    return replace(reply, summed=incoming.summed) if incoming.summed else reply


class Exchange:
    """Sends requests (calls) to sites, at most one at a time to each, and waits for their replies.

    A site that can't apply a compressed model patch is sent the whole model, and one that has restarted or whose
    message was lost is asked again. A site that misses the deadline counts as having replied with a failure.

    Args:
        transport: Carries the messages.
        recorder: Gets the size of each message, and the notices of a long wait.
        deadline: Seconds to wait for each reply, or None for no limit.
        singly: Take one reply at a time, so that large ones wait at the SuperLink and not in memory.
    """

    def __init__(
        self, transport: Transport, recorder: RoundRecorder, *, deadline: float | None, singly: bool = False
    ) -> None:
        self._transport = transport
        self._clock = transport.clock
        self._recorder = recorder
        self._deadline = deadline
        self._singly = singly
        self.calls: list[Call] = []
        self._unsent: list[Call] = []
        self._waiting: dict[str, Call] = {}  # by message id
        self._given_up: deque[Call] = deque()
        self._pulled: Iterator[Incoming] | None = None  # the unread replies of the latest fetch, which may be lazy
        self._pulled_at = self._looked_at = self._clock.now()
        self._notified_after = _FIRST_NOTICE_SECONDS / 2

    def open(self, call: Call, *, counted: bool = True) -> None:
        """Queue a request to a site, to be sent when a reply is next awaited. `counted` logs its bytes as traffic."""
        self.calls.append(call)
        self._queue(call, counted=counted)

    def in_order(self) -> Iterator[tuple[Call, Reply]]:
        """Yield each request with the site's reply, in the order of the requests, including any queued meanwhile.

        Ignoring the order of arrival makes floating-point sums of the replies the same in every run.
        """
        ready: dict[Call, Incoming | None] = {}
        for call in self.calls:
            while call not in ready and (ended := self._next(awaited=call)):
                ready[ended[0]] = ended[1]
                del ended  # so that a large reply is freed as soon as the caller has used it
            yield call, self._read(call, ready.pop(call))

    def as_they_arrive(self) -> Iterator[tuple[Call, Reply]]:
        """Yield each request with the site's reply, in the order of arrival, until no request is outstanding."""
        while ended := self._next():
            yield ended[0], self._read(*ended)
            del ended  # so that a large reply is freed before the next one arrives

    def _read(self, call: Call, incoming: Incoming | None) -> Reply:
        """Decode a reply and count its bytes. The sender is taken from the call, since a reply could claim any name."""
        if (incoming is None or incoming.error) and call.member.node in self._transport.admissions().revoked:
            return Reply.problem(Status.FAILED, REVOKED)  # Flower would say that the node has sent no heartbeat
        if incoming is None:
            return Reply.problem(Status.FAILED, LATE)
        if not incoming.error:
            self._recorder.transfers.append(Transfer(call.site, SERVER, incoming.size))
        return open_reply(incoming)

    def _next(self, awaited: Call | None = None) -> tuple[Call, Incoming | None] | None:
        """Wait until a request to a site is answered or given up, and return it with its reply, or with None for none.

        Return None if no request is outstanding. `awaited` is the one whose reply the caller needs before any other.
        """
        while True:
            self._send_queued()
            if self._given_up:
                return self._given_up.popleft(), None
            if not self._waiting:
                return None
            fresh = self._pulled is None
            if self._pulled is None:
                self._pulled_at = self._clock.now()
                self._pulled = self._pull(awaited)
            for incoming in self._pulled:
                if (call := self._waiting.pop(incoming.id, None)) and not self._asks_again(call, incoming):
                    return call, incoming
            self._pulled = None
            self._review()
            if fresh and self._waiting and not (self._unsent or self._given_up):
                self._clock.wait(min(map(self._due, self._waiting.values())))

    def _asks_again(self, call: Call, incoming: Incoming) -> bool:
        """Resend a request that was lost, or whose site needs the whole model, and return whether it was resent."""
        if incoming.lost and call.member.connected_at and call.resends < _RESENDS:
            if self._clock.now() >= self._due(call):
                return False
            call.resends += 1
            self._send_again(call, self._connections())
            return True
        whole = call.question.whole
        if whole is None or kind_of(incoming.reply) != Status.NEEDS_MODEL or call.question.body == whole():
            return False
        self._read(call, incoming)
        call.question = call.question._replace(body=whole())
        self._queue(call)
        return True

    def _queue(self, call: Call, *, counted: bool = True) -> None:
        if counted:
            size = len(call.instruction.encode()) + len(call.question.body)
            self._recorder.transfers.append(Transfer(SERVER, call.site, size))
        self._unsent.append(call)

    def _send_queued(self) -> None:
        calls = self._unsent
        if not calls:
            return
        self._unsent = []
        # The lifetime keeps a slow site from working through a queue of rounds that are long over.
        lifetime = self._deadline and self._deadline + 5
        messages = [
            Outgoing(call.member.node, call.instruction, call.question.body, lifetime, call.summed) for call in calls
        ]
        for message_id, call in zip(self._transport.send(messages), calls, strict=True):
            if message_id:
                self._waiting[message_id] = call
            else:
                self._given_up.append(call)

    def _pull(self, awaited: Call | None) -> Iterator[Incoming]:
        if not self._singly:
            return iter(self._transport.receive(list(self._waiting)))
        in_order = awaited and not self._deadline  # with a deadline, a reply that waited its turn could expire
        ids = [key for key, call in self._waiting.items() if call is awaited or not in_order]
        return itertools.chain.from_iterable(self._transport.receive([key]) for key in ids)

    def _review(self) -> None:
        """Give up on requests that were overdue when replies were last fetched, and resend those to restarted sites."""
        late = [key for key, call in self._waiting.items() if self._due(call) <= self._pulled_at]
        self._given_up += sorted(map(self._waiting.pop, late), key=lambda call: call.site)
        if self._waiting and self._pulled_at > self._looked_at + _RESTART_CHECK_SECONDS:
            self._looked_at = self._pulled_at
            can_restart = any(call.member.connected_at for call in self._waiting.values())  # no simulated site can
            online = self._connections() if can_restart else {}
            for key, call in list(self._waiting.items()):  # a restart loses a message, and Flower won't say so
                if online.get(call.member.node, call.member.connected_at) != call.member.connected_at:
                    self._send_again(self._waiting.pop(key), online)
            self._notify_of_wait()

    def _connections(self) -> dict[int, str]:
        return {node.id: node.connected_at for node in self._transport.nodes()}

    def _send_again(self, call: Call, online: Mapping[int, str]) -> None:
        call.member = replace(call.member, connected_at=online.get(call.member.node, call.member.connected_at))
        self._queue(call)

    def _notify_of_wait(self) -> None:
        since = self._pulled_at - self._notified_after * 2
        if slow := [call for call in self._waiting.values() if call.member.connected_at and call.asked_at <= since]:
            self._notified_after *= 2
            detail = f"for {listed(call.site for call in slow)}, after {self._notified_after:.0f} s"
            self._recorder.notify(Event(max(call.instruction.round for call in slow), "waiting", "", detail))

    def _due(self, call: Call) -> float:
        return call.asked_at + (self._deadline or math.inf)


def listed(names: Iterable[str]) -> str:
    """Return the first few of some sites' names in alphabetical order, and the count of the others."""
    names = sorted(names)
    shown = ", ".join(names[:_NAMED])
    return f"{shown} and {len(names) - _NAMED} more" if len(names) > _NAMED else shown
