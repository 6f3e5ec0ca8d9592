"""Which sites are in the run, by name. Flower's node ids are only their addresses."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from flwr.app import Message
from flwr.serverapp import Grid

from umbel.common.config.schema import Config
from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.common.model.layout import digest
from umbel.common.wire.clock import POLL_SECONDS
from umbel.common.wire.details import Greeting
from umbel.common.wire.frames import Action, Instruction, Status
from umbel.privacy.terms import Terms
from umbel.server.sites.exchange import Member, address, listed, open_reply, push
from umbel.server.sites.recorder import SERVER, Event, RoundRecorder
from umbel.tasks.context import ModelContext

RETRY_SECONDS = 60.0  # the longest pause before a site that couldn't join is asked again
_FIRST_RETRY_SECONDS = 4.0
_NAMED = 5  # of the sites that join at once


def sole_trainer(config: Config, trainers: Collection[str]) -> str | None:
    """Return the site that trains a run alone, by the experiment's wish or because no other has yet sent an update."""
    if config.strategy.only_site is None and len(trainers) == 1:
        return next(iter(trainers))
    return config.strategy.only_site


def audience(members: Sequence[Member], only_site: str | None) -> tuple[list[Member], dict[str, str]]:
    """Return the sites that may be sent the run's model, and for each of the others why not.

    A model that `only_site` has trained alone goes to the others only with that site's consent.
    """
    owner = next((member for member in members if member.name == only_site), None)
    if only_site is None or (owner and not owner.keeps_own_model):
        return list(members), {}
    reason = f"{only_site} doesn't let its own model go to other sites (policy.share_own_model)"
    return [owner] if owner else [], {member.name: reason for member in members if member is not owner}


class Roster:
    """Sends the plan to each node that appears, and admits those that answer with the same model."""

    def __init__(
        self,
        plan: bytes,
        context: ModelContext,
        recorder: RoundRecorder,
        *,
        hear: Callable[[str, Terms], None] = lambda *_: None,
    ) -> None:
        """`plan` is the bytes that the sites are sent. `hear` gets what each site says that it enforces."""
        self._hear = hear
        self._body = plan
        self._recorder = recorder
        self._fingerprint = context.fingerprint
        self._code = context.code_digest
        self.plan_digest = digest([self._body])
        self._members: dict[str, Member] = {}
        self._greeted: set[int] = set()  # nodes that answered, or have yet to
        self._asked: dict[str, tuple[int, str]] = {}  # by message id: the node, and the name registered for its key
        self._online: dict[int, str] = {}  # each node, and when it connected
        self._retry_at: dict[int, float] = {}  # nodes that aren't in the run, and may be able to join later
        self._pauses: dict[int, float] = {}  # the last one before such a retry
        self._problems: dict[int, str] = {}  # why each of them isn't in the run
        self._failed: set[int] = set()  # those that failed to join, which is not the same as refusing
        self._deciding: dict[int, str] = {}  # those whose operator has yet to approve the run, with their names
        self._round = 0
        self._in_order: list[Member] = []  # the members, until they change
        self._nodes: object = None  # as the Grid last listed them
        self.without_data: set[str] = set()  # sites that a partition of pooled data has left empty
        self.last_problem = ""

    def gather(self, grid: Grid, number: int, *, expected: int, enough: int, timeout: float) -> list[Member]:
        """Return the members that are online, by name, once there are `enough` or all `expected` have answered."""
        self._round = number
        end = time.monotonic() + timeout
        told = False
        while True:
            polled = time.monotonic()
            self._poll(grid)
            members = self._members.values()
            undecided = self._deciding.keys() | {node for node, _ in self._asked.values()}
            answered = len(self._greeted) - len(undecided & self._greeted)
            if len(members) >= enough or answered >= expected or polled >= end:
                self._in_order = self._in_order or sorted(members, key=lambda member: member.name)
                return self._in_order
            if not told and polled > end - timeout + 30:
                names = {*self._deciding.values(), *(name for _, name in self._asked.values() if name)}
                detail = f"{answered} of {expected} sites have answered"
                if names:
                    detail = f"for {listed(names)}; {detail}"
                self._recorder.notify(Event(number, "waiting", "", detail))
                told = True
            time.sleep(max(0.0, polled + POLL_SECONDS - time.monotonic()))

    def holds(self, member: Member) -> bool:
        return member.name in self._members

    def lacks_answers(self, expected: int) -> bool:
        """Return whether some of the `expected` sites are away or have failed, as opposed to having refused."""
        return len(self._greeted) - len(self._asked) < expected or bool(self._failed)

    def dismiss(self, name: str, reason: str = "") -> None:
        """Ask the site for no more work until it connects anew, or says that its file has changed."""
        member = self._members.pop(name, None)
        if member and member.is_real:
            self._problems[member.node] = reason
            self._retry_later(member.node)
        self._in_order = []

    def greet_again(self, name: str) -> None:
        if member := self._members.pop(name, None):
            self._greeted.discard(member.node)
            self._in_order = []
            self._nodes = None

    def _poll(self, grid: Grid) -> None:
        found = grid.get_nodes()
        if isinstance(found, tuple) and found is self._nodes and not (self._asked or self._retry_at):
            return  # a simulation's nodes never change, and a round must not cost more for there being many
        self._in_order = []
        self._nodes = found
        nodes = {info.node_id: info for info in found}
        online = {node: info.last_activated_at for node, info in nodes.items()}
        # A node that has left or restarted has lost its messages, and may be back with other settings.
        if gone := {node for node, since in self._online.items() if online.get(node) != since}:
            self._greeted -= gone
            self._failed -= gone
            self._problems = {node: why for node, why in self._problems.items() if node not in gone}
            self._deciding = {node: name for node, name in self._deciding.items() if node not in gone}
            self._members = {name: member for name, member in self._members.items() if member.node not in gone}
            self._asked = {key: asked for key, asked in self._asked.items() if asked[0] not in gone}
        self._online = online
        for node in [node for node, due in self._retry_at.items() if due <= time.monotonic() or node in gone]:
            del self._retry_at[node]
            self._greeted.discard(node)
        instruction = Instruction(Action.JOIN, self.plan_digest)
        new = sorted(online.keys() - self._greeted)
        again = replace(instruction, action=Action.REJOIN)
        messages = [address(node, again if node in self._problems else instruction, self._body) for node in new]
        for message_id, node in zip(push(grid, messages), new, strict=True):
            if message_id:
                self._asked[message_id] = node, nodes[node].name
                self._greeted.add(node)
        replies = grid.pull_messages(list(self._asked)) if self._asked else []
        if joined := [name for reply in replies if (name := self._admit(grid, reply))]:
            who = ", ".join(sorted(joined)) if len(joined) <= _NAMED else f"{len(joined)} sites"
            sent = len(instruction.encode()) + len(self._body)
            detail = f"{who}, with a plan of {sent} bytes; {len(self._members)} in all"
            self._recorder.notify(Event(self._round, "joined", "", detail))

    def _retry_later(self, node: int) -> None:
        first = _FIRST_RETRY_SECONDS if self._online[node] else RETRY_SECONDS
        self._pauses[node] = min(max(first, 2 * self._pauses.get(node, 0)), RETRY_SECONDS)
        self._retry_at[node] = time.monotonic() + self._pauses[node]

    def _admit(self, grid: Grid, message: Message) -> str:
        """Return the site's name, if it is in the run now."""
        if (asked := self._asked.pop(message.metadata.reply_to_message_id, None)) is None:
            return ""
        node, registered = asked
        name = registered or f"node {node}"
        reply = open_reply(message)
        self._failed.discard(node)
        self._deciding.pop(node, None)
        try:
            if reply.status is not Status.OK:
                raise WireError(reply.reason)
            greeting = Greeting.decode(reply.payload)
            if registered and greeting.name != registered:
                raise WireError(f"it calls itself {greeting.name!r}, but its key is registered as {registered!r}")
            name = greeting.name
            if name in self._members or name == SERVER:
                raise WireError("that name is taken; give each site its own")
            if greeting.fingerprint != self._fingerprint.hex():
                raise WireError(
                    "it built another model than the server's: their tensors, shapes, dtypes or frozen weights differ; "
                    "install the same task code and pretrained weights at both"
                )
        except WireError as error:
            self.last_problem = f"{name}: {error}"
            undecided = reply.failure is Failure.AWAITS_APPROVAL
            if self._problems.get(node) != str(error):
                self._recorder.notify(Event(self._round, "waiting" if undecided else "refused", name, str(error)))
            self._problems[node] = str(error)
            if reply.terms:
                self._hear(name, Terms.decode(reply.terms))
            if undecided:
                self._deciding[node] = name
            elif reply.status is Status.FAILED:
                self._failed.add(node)
            if reply.status is Status.FAILED or (reply.status is Status.REFUSED and self._online[node]):
                self._retry_later(node)
            if reply.status is Status.OK:  # otherwise the site knows already
                push(grid, [address(node, Instruction(Action.NOTICE, self.plan_digest), str(error).encode())])
            return ""
        self._problems.pop(node, None)
        introduction = greeting.introduction
        if introduction.version:
            self._recorder.versions[name] = introduction.version
        if not greeting.has_data:
            self.last_problem = f"{name} has no training data"
            self.without_data.add(name)
            self._recorder.notify(Event(self._round, "skipped", name, "it has no training data"))
            return ""
        initial = bytes.fromhex(greeting.initial)
        self._members[name] = Member(name, node, self._online[node], initial, **introduction.table())
        self._hear(name, Terms.decode(reply.terms))
        if greeting.code != self._code.hex():
            detail = "its copy of the task's or the algorithm's module is not the server's, but it takes part"
            self._recorder.notify(Event(self._round, "differs", name, detail))
        return name
