"""Sending instructions over a Flower Grid and gathering the replies."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from umbel.common.errors import RunError, WireError
from umbel.common.messages import unwrap, wrap
from umbel.common.wire import Action, Instruction, Reply, Status, printable, status_of
from umbel.strategies.journal import SERVER, Journal, Transfer

POLL_SECONDS = 0.3  # each poll costs the SuperLink a database query, and a SuperNode looks only every 3 s
_RESTART_CHECK_SECONDS = 2
_MESSAGE_TYPES = {Action.JOIN: "query", Action.NOTICE: "query", Action.TRAIN: "train", Action.EVALUATE: "evaluate"}


def address(node: int, instruction: Instruction, body: bytes, *, ttl: float | None = None) -> Message:
    content = wrap([instruction.encode(), body])
    return Message(content, node, _MESSAGE_TYPES[instruction.action], ttl=ttl, group_id=str(instruction.round))


def push(grid: Grid, messages: list[Message]) -> list[str]:
    """The ids of the messages. One that the SuperLink didn't take, since its node has just left, has an empty id."""
    ids = [message_id or "" for message_id in grid.push_messages(messages)] if messages else []
    if len(ids) != len(messages):
        raise RunError("The SuperLink didn't take the round's messages. Its log says why.")
    return ids


def open_reply(message: Message) -> Reply:
    if message.has_error():
        return Reply.problem(Status.FAILED, f"Flower reports: {printable(message.error.reason or '')}")
    try:
        return Reply.decode(*unwrap(message, 1))
    except WireError as error:
        return Reply.problem(Status.FAILED, f"its reply can't be read: {error}")


def pause(since: float) -> None:
    """Sleep for what is left of a polling interval."""
    time.sleep(max(0.0, since + POLL_SECONDS - time.monotonic()))


@dataclass(frozen=True)
class Member:
    """A site that has joined the run."""

    name: str
    node: int
    connected_at: str
    initial: bytes  # digest of the weights that the site built from the seed


@dataclass
class Call:
    site: str
    node: int
    connected_at: str
    instruction: Instruction
    body: bytes
    answered: bool = False


class Exchange:
    """One set of instructions, each to another site, and their replies."""

    def __init__(self, journal: Journal, *, deadline: float | None) -> None:
        self._journal, self._deadline = journal, deadline
        self.calls: list[Call] = []
        self._sent: list[tuple[Message, Call]] = []
        self._by_id: dict[str, Call] = {}

    def ask(self, member: Member, instruction: Instruction, body: bytes) -> Message:
        self.calls.append(Call(member.name, member.node, member.connected_at, instruction, body))
        return self._message(self.calls[-1])

    def collect(self, grid: Grid, whole_model: Callable[[], bytes]) -> Iterator[Message]:
        """Send everything, and yield the replies that meet the deadline.

        They come in the order of the calls, whatever order they arrive in, so that sums are the same in every run.
        A site that can't use its patches is sent the whole model, and one that has restarted is asked again.
        """
        looked = time.monotonic()
        end = looked + (self._deadline or float("inf"))
        ids = push(grid, [message for message, _ in self._sent])
        waiting = {message_id: index for index, message_id in enumerate(ids) if message_id}
        ready: dict[int, Message | None] = {index: None for index, message_id in enumerate(ids) if not message_id}
        turn = 0

        def ask_again(index: int) -> None:
            if message_id := push(grid, [self._message(self.calls[index])])[0]:
                waiting[message_id] = index
            else:
                ready[index] = None

        while waiting and (polled := time.monotonic()) < end:
            before = len(waiting)
            for reply in grid.pull_messages(list(waiting)):
                if (index := waiting.pop(reply.metadata.reply_to_message_id, None)) is None:
                    continue
                if _needs_model(reply) and self.calls[index].body is not whole_model():
                    call, _ = self.read(reply)
                    call.body, call.answered = whole_model(), False
                    ask_again(index)
                else:
                    ready[index] = reply
                while turn in ready:
                    yield from filter(None, [ready.pop(turn)])
                    turn += 1
                if time.monotonic() >= end:
                    break
            if waiting and polled > looked + _RESTART_CHECK_SECONDS:
                looked = polled
                for message_id in self._lost(grid, waiting):
                    ask_again(waiting.pop(message_id))
            if len(waiting) == before:
                pause(polled)
        yield from filter(None, (ready[index] for index in sorted(ready)))

    def read(self, message: Message) -> tuple[Call, Reply]:
        """Whose reply this is, by the instruction that it answers and never by what it claims."""
        if message.metadata.reply_to_message_id not in self._by_id:  # a message has its id only once it is pushed
            self._by_id = {sent.metadata.message_id: call for sent, call in self._sent}
        call = self._by_id[message.metadata.reply_to_message_id]
        call.answered = True
        if message.has_content():
            records = message.content.array_records.values()
            size = sum(len(array.data) for record in records for array in record.values())
            self._journal.transfers.append(Transfer(call.site, SERVER, size))
        return call, open_reply(message)

    def _lost(self, grid: Grid, waiting: dict[str, int]) -> list[str]:
        """Messages whose node has connected anew. Flower would wait for their replies for good."""
        online, lost = {info.node_id: info.last_activated_at for info in grid.get_nodes()}, []
        for message_id, call in ((message_id, self.calls[index]) for message_id, index in waiting.items()):
            if online.get(call.node, call.connected_at) != call.connected_at:
                call.connected_at = online[call.node]
                lost.append(message_id)
        return lost

    def _message(self, call: Call) -> Message:
        self._journal.transfers.append(Transfer(SERVER, call.site, len(call.instruction.encode()) + len(call.body)))
        # The lifetime keeps a slow site from working through a queue of rounds that are long over.
        message = address(call.node, call.instruction, call.body, ttl=self._deadline and self._deadline + 5)
        self._sent.append((message, call))
        return message


def _needs_model(reply: Message) -> bool:
    try:
        return reply.has_content() and status_of(*unwrap(reply, 1)) == Status.NEEDS_MODEL
    except WireError:
        return False
