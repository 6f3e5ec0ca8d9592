"""Sending instructions over a Flower Grid and gathering the replies."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from flwr.app import Array, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from umbel.common.errors import Outage, WireError
from umbel.common.wire.clock import Clock
from umbel.common.wire.frames import SUM_STEPS, Action, Instruction, Reply, Status, printable, status_of
from umbel.server.sites.recorder import SERVER, Event, RoundRecorder, Transfer
from umbel.transport.flower.messages import as_array, frames_of, unwrap, wrap

_RESTART_CHECK_SECONDS = 2
_NO_LIMIT = 365 * 86_400  # Flower takes a message without a lifetime to have 12 hours
_FIRST_WORD_SECONDS = 30  # of a wait for sites; each later word comes after twice the time
_RESENDS = 3
_NAMED = 10
_LOST = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)
_MESSAGE_TYPES = {
    Action.JOIN: "query",
    Action.REJOIN: "query",
    Action.POLL: "query",
    Action.NOTICE: "query",
    Action.TRAIN: "train",
    Action.EVALUATE: "evaluate",
    Action.ASSESS: "evaluate",
    Action.SURVEY: "query",
    Action.DELIVER: "query",
    Action.ADAPT: "train",
    **dict.fromkeys(SUM_STEPS, "query"),
}


def address(node: int, instruction: Instruction, body: bytes | Array, *, ttl: float | None = None) -> Message:
    content = wrap([instruction.encode(), body])
    return Message(
        content, node, _MESSAGE_TYPES[instruction.action], ttl=ttl or _NO_LIMIT, group_id=str(instruction.round)
    )


def push(grid: Grid, messages: list[Message]) -> list[str]:
    """Send `messages`, and return their ids. The id is empty where the SuperLink declined one, as its node had left."""
    ids = [message_id or "" for message_id in grid.push_messages(messages)] if messages else []
    if len(ids) != len(messages):
        raise Outage("The SuperLink didn't take the round's messages. Its log says why.")
    return ids


def open_reply(message: Message) -> Reply:
    if message.has_error():
        return Reply.problem(Status.FAILED, f"Flower reports: {printable(message.error.reason or '')}")
    try:
        return Reply.decode(*unwrap(message, 1))
    except WireError as error:
        return Reply.problem(Status.FAILED, f"its reply can't be read: {error}")


@dataclass(frozen=True)
class Member:
    """A site that has joined the run."""

    name: str
    node: int
    connected_at: str
    initial: bytes  # digest of the weights that the site built from the seed
    weight: int = 1  # of its updates, where the run needs to know that of every site
    colludes: bool = False
    card: str = ""  # this and the rest are as in its `Introduction`
    roster: str = ""
    roster_provisioned: bool = False
    demands_sum: bool = False
    keeps_own_model: bool = False
    version: str = ""

    @property
    def is_real(self) -> bool:
        """Whether the site is on a SuperNode. A simulated node never connects."""
        return bool(self.connected_at)


@dataclass(eq=False)
class Call:
    """One instruction to one site, with what is needed to send it again."""

    member: Member
    instruction: Instruction
    body: bytes
    whole: Callable[[], bytes] | None  # the body for a site that can't use its patches
    asked_at: float
    message: Message | None = None  # as it was last sent
    answered: bool = False
    resends: int = 0  # after it was lost on the way

    @property
    def site(self) -> str:
        return self.member.name


class Exchange:
    """Sends instructions to sites and gathers their replies. A site has at most one open call.

    A site that can't use its patches is sent the whole model, and one that has restarted or
    whose message was lost is asked again.
    """

    def __init__(self, recorder: RoundRecorder, clock: Clock, *, deadline: float | None, singly: bool = False) -> None:
        """With `singly` it pulls one reply at a time, so that large ones wait at the SuperLink and not in memory."""
        self._singly = singly
        self._recorder = recorder
        self._clock = clock
        self._deadline = deadline
        self.calls: list[Call] = []
        self._shared = as_array(b"")  # the last body, which Flower then hashes once for all the sites
        self._unsent: list[tuple[Message, Call]] = []
        self._waiting: dict[str, Call] = {}  # by message id
        self._given_up: deque[Call] = deque()
        self._by_id: dict[str, Call] = {}
        self._pulled: Iterator[Message] | None = None  # the rest of the latest pull, which may be lazy
        self._pulled_at = self._looked_at = clock.now()
        self._told_after = _FIRST_WORD_SECONDS / 2

    def ask(
        self, member: Member, instruction: Instruction, body: bytes, whole: Callable[[], bytes] | None = None
    ) -> Message:
        self.calls.append(Call(member, instruction, body, whole, self._clock.now()))
        return self._send(self.calls[-1])

    def reopen(self, call: Call) -> None:
        """Send a call from a checkpoint again, without counting its bytes a second time."""
        self.calls.append(call)
        self._send(call, counted=False)

    def collect(self, grid: Grid) -> Iterator[Message]:
        """Yield the replies that meet the deadline, including those to calls that are made meanwhile.

        They come in the order of the calls, whatever order they arrive in, so that sums are the same in every run.
        """
        ready: dict[Call, Message | None] = {}
        for call in self.calls:
            while call not in ready and (ended := self.next(grid, awaited=call)):
                ready[ended[0]] = ended[1]
                del ended  # or a large reply would outlive its turn
            yield from filter(None, [ready.pop(call)])

    def next(self, grid: Grid, awaited: Call | None = None) -> tuple[Call, Message | None] | None:
        """Wait for the next call to end, and return it with its reply if that came in time.

        Return None if no call is open. `awaited` is the call whose reply the caller needs before any other.
        """
        while True:
            self._push(grid)
            if self._given_up:
                return self._given_up.popleft(), None
            if not self._waiting:
                return None
            fresh = self._pulled is None
            if self._pulled is None:
                self._pulled_at = self._clock.now()
                self._pulled = self._pull(grid, awaited)
            for reply in self._pulled:
                if (call := self._waiting.pop(reply.metadata.reply_to_message_id, None)) is None:
                    continue
                if reply.has_error() and reply.error.code in _LOST and self._may_resend(call):
                    call.resends += 1
                    self._send_again(call, _connections(grid))
                    continue
                if not (call.whole and _needs_model(reply) and call.body != call.whole()):
                    return call, reply
                self.read(reply)
                call.body = call.whole()
                call.answered = False
                self._send(call)
            self._pulled = None
            self._review(grid)
            if fresh and self._waiting and not (self._unsent or self._given_up):
                self._clock.wait(min(map(self._due, self._waiting.values())))

    def read(self, message: Message) -> tuple[Call, Reply]:
        """Decode a reply, count its bytes, and return it with its call.

        The sender is known by the instruction that the reply answers, and never by what the reply claims.
        """
        if message.metadata.reply_to_message_id not in self._by_id:  # a message has its id only once it is pushed
            self._by_id = {call.message.metadata.message_id: call for call in self.calls if call.message}
        call = self._by_id.pop(message.metadata.reply_to_message_id)
        call.answered = True
        if message.has_content():
            self._recorder.transfers.append(Transfer(call.site, SERVER, sum(map(len, frames_of(message)))))
        return call, open_reply(message)

    def _send(self, call: Call, *, counted: bool = True) -> Message:
        if counted:
            self._recorder.transfers.append(
                Transfer(SERVER, call.site, len(call.instruction.encode()) + len(call.body))
            )
        if self._shared.data is not call.body:
            self._shared = as_array(call.body)
        # The lifetime keeps a slow site from working through a queue of rounds that are long over.
        ttl = self._deadline and self._deadline + 5
        call.message = address(call.member.node, call.instruction, self._shared, ttl=ttl)
        self._unsent.append((call.message, call))
        return call.message

    def _pull(self, grid: Grid, awaited: Call | None) -> Iterator[Message]:
        if not self._singly:
            return iter(grid.pull_messages(list(self._waiting)))
        in_order = awaited and not self._deadline  # with one, a reply that waited its turn could expire
        ids = [key for key, call in self._waiting.items() if call is awaited or not in_order]
        return itertools.chain.from_iterable(grid.pull_messages([key]) for key in ids)

    def _push(self, grid: Grid) -> None:
        unsent = self._unsent
        self._unsent = []
        for message_id, (_, call) in zip(push(grid, [message for message, _ in unsent]), unsent, strict=True):
            if message_id:
                self._waiting[message_id] = call
            else:
                self._given_up.append(call)

    def _review(self, grid: Grid) -> None:
        """Give up on calls that were due before the latest pull, and ask again where a node has connected anew."""
        late = [key for key, call in self._waiting.items() if self._due(call) <= self._pulled_at]
        self._given_up += sorted(map(self._waiting.pop, late), key=lambda call: call.site)
        if self._waiting and self._pulled_at > self._looked_at + _RESTART_CHECK_SECONDS:
            self._looked_at = self._pulled_at
            online = _connections(grid)
            for key, call in list(self._waiting.items()):  # Flower would wait for these replies for good
                if online.get(call.member.node, call.member.connected_at) != call.member.connected_at:
                    self._send_again(self._waiting.pop(key), online)
            self._tell_of_wait()

    def _may_resend(self, call: Call) -> bool:
        return call.member.is_real and call.resends < _RESENDS and self._clock.now() < self._due(call)

    def _send_again(self, call: Call, online: Mapping[int, str]) -> None:
        call.member = replace(call.member, connected_at=online.get(call.member.node, call.member.connected_at))
        self._send(call)

    def _tell_of_wait(self) -> None:
        since = self._pulled_at - self._told_after * 2
        if slow := [call for call in self._waiting.values() if call.member.is_real and call.asked_at <= since]:
            self._told_after *= 2
            detail = f"for {listed(call.site for call in slow)}, after {self._told_after:.0f} s"
            self._recorder.notify(Event(max(call.instruction.round for call in slow), "waiting", "", detail))

    def _due(self, call: Call) -> float:
        return call.asked_at + (self._deadline or math.inf)


def listed(names: Iterable[str]) -> str:
    """Return the first few of some sites' names, and the count of the others."""
    names = sorted(names)
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)


def _connections(grid: Grid) -> dict[int, str]:
    return {info.node_id: info.last_activated_at for info in grid.get_nodes()}


def _needs_model(reply: Message) -> bool:
    return list(map(status_of, frames_of(reply))) == [Status.NEEDS_MODEL]
