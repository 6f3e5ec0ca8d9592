"""Admitting sites to a run, and tracking them as they disconnect and return. A site is known by its name."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from umbel.common.config.schema import Config
from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.common.model.layout import digest
from umbel.common.round import Member
from umbel.common.wire.clock import POLL_SECONDS
from umbel.common.wire.details import Greeting
from umbel.common.wire.frames import NO_TOKEN, Action, Instruction, Reply, Status, has_other_version
from umbel.privacy.terms import Terms
from umbel.server.sites.accepted import Accepted
from umbel.server.sites.attendance import NOTICE_SECONDS, ShutOut, shut_out, wanted_nodes
from umbel.server.sites.exchange import REVOKED, listed, open_reply
from umbel.server.sites.recorder import SERVER, Event, RoundRecorder
from umbel.tasks.components import Components
from umbel.transport.base import Incoming, Node, Outgoing, Transport

RETRY_SECONDS = 60.0  # the longest pause before a site that couldn't join is asked again
_FIRST_RETRY_SECONDS = 4.0
_NAMED = 5  # if more sites than this join at once, the event gives only their number


def sole_trainer(config: Config, trainers: Collection[str]) -> str | None:
    """Return the name of the only site that trains a model (`strategy.only_site`, or a lone trainer), or else None."""
    if config.strategy.only_site is None and len(trainers) == 1:
        return next(iter(trainers))
    return config.strategy.only_site


def audience(members: Sequence[Member], only_site: str | None) -> tuple[list[Member], dict[str, str]]:
    """Return the sites that may be sent the run's model, and for each of the other sites the reason why not.

    A model that `only_site` has trained alone goes to the others only with that site's consent.
    """
    owner = next((member for member in members if member.name == only_site), None)
    if only_site is None or (owner and not owner.introduction.keeps_own_model):
        return list(members), {}
    reason = f"{only_site} doesn't let its own model go to other sites (policy.share_own_model)"
    return [owner] if owner else [], {member.name: reason for member in members if member is not owner}


class Membership:
    """The interface through which the code that queries sites reports those that refuse a run or lose their state.

    `Roster` implements it for a run. This base class ignores the reports, for queries that are asked outside any run.

    Attributes:
        plan_digest: The digest of the plan, which every instruction names.
        last_problem: What last went wrong with a site, for the error if the run can't go on.
        on_ahead: Called with the name of a site that has gone past the run's checkpoint, and can't go back to it.
    """

    def __init__(self, plan_digest: bytes = NO_TOKEN) -> None:
        self.plan_digest = plan_digest
        self.last_problem = ""
        self.on_ahead: Callable[[str], None] = lambda site: None

    def holds(self, member: Member) -> bool:
        """Return whether the site is still in the run."""
        return True

    def dismiss(self, name: str, reason: str) -> None:
        """Take the site out of the run. A real site is invited again later, in case its site.toml has changed."""

    def greet_again(self, name: str) -> None:
        """Make a site rejoin the run, by sending it the run's settings again, before it is asked anything else."""

    def forget(self, name: str) -> None:
        """Make a site that has lost its stored state rejoin, and drop the record of its last used update."""

    def hear(self, name: str, terms: bytes) -> None:
        """Record the privacy policy that a site says it enforces, such as its total budget. `terms` is its encoding."""


class Roster(Membership):
    """Tracks which sites are in a run, and admits new ones.

    Each node that connects is sent the plan (the sites' share of the settings), and its site is admitted if it has
    built the same model as the server.

    Args:
        config: The run's settings.
        plan: The plan as the sites are sent it.
        components: The server's own model and code, which a site's must match.
        transport: Carries the messages.
        recorder: Gets an event for each site that joins or can't.

    Attributes:
        accepted: Each site's last update that the server used.
        faulty: The simulated sites that play an attack.
        without_data: The sites that a partition of pooled data has left empty.
        shut_out: The revoked sites that the run lacks.
        on_terms: Called with what each site says that it enforces.
        on_lost_state: Called with the name of a site that has lost its state.
    """

    def __init__(
        self, config: Config, plan: bytes, components: Components, transport: Transport, recorder: RoundRecorder
    ) -> None:
        super().__init__(digest([plan]))
        self._config = config
        self._plan = plan
        self._components = components
        self._transport = transport
        self._recorder = recorder
        self._members: dict[str, Member] = {}
        self._greeted: set[int] = set()  # nodes that have been sent the plan
        self._asked: dict[str, Node] = {}  # nodes that have yet to answer the plan, by message id
        self._online: dict[int, str] = {}  # each node, and when it connected
        self._retry_at: dict[int, float] = {}  # nodes that aren't in the run, and may be able to join later
        self._pauses: dict[int, float] = {}  # each node's last pause before a retry
        self._problems: dict[int, str] = {}  # for each node that isn't in the run, the reason
        self._failed: set[int] = set()  # nodes that failed to join, which is not the same as refusing
        self._deciding: dict[int, str] = {}  # nodes whose operator has yet to approve the run, with their names
        self._outdated: set[int] = set()  # nodes of another wire version, which a run that has begun waits for
        self._round = 0
        self._in_order: list[Member] = []  # the members sorted by name, cached until they change
        self._nodes: object = None  # the transport's last list of nodes
        self.accepted = Accepted()
        self.faulty: set[str] = set()
        self.without_data: set[str] = set()
        self.shut_out = ShutOut([], 0)
        self.on_terms: Callable[[str, Terms], None] = lambda site, terms: None
        self.on_lost_state: Callable[[str], None] = lambda site: None

    def gather(self, number: int, *, enough: int, timeout: float) -> Sequence[Member]:
        """Wait for sites to join in round `number`, and return the connected members in the order of their names.

        The wait ends when there are `enough`, when all sites have answered, or after `timeout` seconds. No revoked
        site is waited for. The same list object is returned until the members change, so that callers can skip work
        for each site.
        """
        self._round = number
        end = time.monotonic() + timeout
        notified = False
        while True:
            polled = time.monotonic()
            self._poll()
            expected = self._expected()
            undecided = self._deciding.keys() | self._outdated | {node.id for node in self._asked.values()}
            answered = len(self._greeted) - len(undecided & self._greeted)
            if len(self._members) >= enough or answered >= expected or polled >= end:
                self._in_order = self._in_order or sorted(self._members.values(), key=lambda member: member.name)
                return self._in_order
            if not notified and polled > end - timeout + NOTICE_SECONDS:
                names = {*self._deciding.values(), *(node.name for node in self._asked.values() if node.name)}
                detail = f"{answered} of {expected} sites have answered"
                if names:
                    detail = f"for {listed(names)}; {detail}"
                self._recorder.notify(Event(number, "waiting", "", detail))
                notified = True
            time.sleep(max(0.0, polled + POLL_SECONDS - time.monotonic()))

    def member(self, name: str) -> Member | None:
        return self._members.get(name)

    def holds(self, member: Member) -> bool:
        return member.name in self._members

    def others(self, members: Sequence[Member], names: Collection[str]) -> Sequence[Member]:
        """Return the `members` that `gather` gave, but for the named ones and those that have left the run since."""
        return [member for member in members if member.name not in names and self.holds(member)]

    def lacks_answers(self) -> bool:
        """Return whether some of the run's sites are disconnected, silent or failing, as opposed to refusing."""
        return len(self._greeted) - len(self._asked) < self._expected() or bool(self._failed)

    def why_absent(self) -> str:
        """Return sentences that name the sites which are revoked or await approval, or else the last problem."""
        reasons = [str(self.shut_out)] if self.shut_out.sites else []
        if self._deciding:
            reasons.append(f"{listed(self._deciding.values())}: {Failure.AWAITS_APPROVAL.value}")
        return " ".join(reasons) or self.last_problem

    def dismiss(self, name: str, reason: str) -> None:
        member = self._members.pop(name, None)
        if member and member.connected_at:
            self._problems[member.node] = reason
            self._retry_later(member.node)
        self._in_order = []

    def greet_again(self, name: str) -> None:
        if member := self._members.pop(name, None):
            self._greeted.discard(member.node)
            self._in_order = []
            self._nodes = None

    def forget(self, name: str) -> None:
        self.greet_again(name)
        self.accepted.set(name, 0, NO_TOKEN)
        self.on_lost_state(name)

    def hear(self, name: str, terms: bytes) -> None:
        self.on_terms(name, Terms.decode(terms))

    def _expected(self) -> int:
        """Return the number of sites that may yet answer."""
        return self._config.clients.taking_part - self.shut_out.places

    def _note_revocations(self) -> None:
        """Log an event for each revoked site that the run has had, or that it lacks."""
        self.shut_out = shut_out(self._transport, self._config)
        former = [name for node, name in self._transport.admissions().revoked.items() if node in self._online]
        for name in [*former, *self.shut_out.sites]:
            self._recorder.notify_once(Event(self._round, "revoked", name, REVOKED))

    def _poll(self) -> None:
        """Invite new nodes to the run, forget those that have left, and admit the sites that have accepted."""
        found = self._transport.nodes()
        if isinstance(found, tuple) and found is self._nodes and not (self._asked or self._retry_at):
            return  # a simulation's nodes never change
        self._in_order = []
        self._nodes = found
        nodes = {node.id: node for node in wanted_nodes(found, self._config)}
        self._note_revocations()
        self._follow({node.id: node.connected_at for node in nodes.values()})
        join = Instruction(Action.JOIN, self.plan_digest)
        rejoin = replace(join, action=Action.REJOIN)
        new = sorted(nodes.keys() - self._greeted)
        messages = [Outgoing(node, rejoin if node in self._problems else join, self._plan) for node in new]
        for message_id, node in zip(self._transport.send(messages), new, strict=True):
            if message_id:
                self._asked[message_id] = nodes[node]
                self._greeted.add(node)
        replies = self._transport.receive(list(self._asked)) if self._asked else []
        if joined := [name for reply in replies if (name := self._admit(reply))]:
            who = ", ".join(sorted(joined)) if len(joined) <= _NAMED else f"{len(joined)} sites"
            detail = f"{who}, with a plan of {len(join.encode()) + len(self._plan)} bytes; {len(self._members)} in all"
            self._recorder.notify(Event(self._round, "joined", "", detail))

    def _follow(self, online: dict[int, str]) -> None:
        """Forget the nodes that have disconnected or restarted, and mark those due a retry to be invited again."""
        if gone := {node for node, since in self._online.items() if online.get(node) != since}:
            self._greeted -= gone
            self._failed -= gone
            self._outdated -= gone
            self._problems = {node: why for node, why in self._problems.items() if node not in gone}
            self._deciding = {node: name for node, name in self._deciding.items() if node not in gone}
            self._members = {name: member for name, member in self._members.items() if member.node not in gone}
            self._asked = {key: node for key, node in self._asked.items() if node.id not in gone}
        self._online = online
        for node in [node for node, due in self._retry_at.items() if due <= time.monotonic() or node in gone]:
            del self._retry_at[node]
            self._greeted.discard(node)

    def _retry_later(self, node: int) -> None:
        first = _FIRST_RETRY_SECONDS if self._online[node] else RETRY_SECONDS
        self._pauses[node] = min(max(first, 2 * self._pauses.get(node, 0)), RETRY_SECONDS)
        self._retry_at[node] = time.monotonic() + self._pauses[node]

    def _admit(self, incoming: Incoming) -> str:
        """Admit or reject a site, given its reply to the invitation to join. Return its name, or "" if rejected."""
        if (node := self._asked.pop(incoming.id, None)) is None:
            return ""
        if incoming.error and node.id in self._transport.admissions().revoked:  # the next poll logs that
            return ""
        name = node.name or f"node {node.id}"
        reply = open_reply(incoming)
        self._failed.discard(node.id)
        self._deciding.pop(node.id, None)
        if self._round > 1 and has_other_version(incoming.reply):
            self._outdated.add(node.id)  # or the sites that were upgraded first would play the rounds without it
        try:
            if reply.status is not Status.OK:
                raise WireError(reply.reason)
            greeting = Greeting.decode(reply.payload)
            name = node.name or greeting.name
            self._check(greeting, node)
        except WireError as error:
            self._turn_away(node.id, name, reply, str(error))
            return ""
        self._problems.pop(node.id, None)
        introduction = greeting.introduction
        if introduction.version:
            self._recorder.versions[name] = introduction.version
        if not greeting.has_data:
            self.last_problem = f"{name} has no training data"
            self.without_data.add(name)
            self._recorder.notify(Event(self._round, "skipped", name, "it has no training data"))
            return ""
        initial = bytes.fromhex(greeting.initial)
        self._members[name] = Member(name, node.id, self._online[node.id], initial, introduction, reply.examples)
        if introduction.faulty:
            self.faulty.add(name)
        self.hear(name, reply.terms)
        if greeting.code != self._components.code_digest.hex():
            detail = "its copy of the task's or the algorithm's module is not the server's, but it takes part"
            self._recorder.notify(Event(self._round, "differs", name, detail))
        return name

    def _check(self, greeting: Greeting, node: Node) -> None:
        """Raise `WireError` if a joining site's name is wrong, taken or unlisted, or its model is not the server's."""
        if node.name and greeting.name != node.name:
            raise WireError(f"it calls itself {greeting.name!r}, but its key is registered as {node.name!r}")
        if greeting.name in self._members or greeting.name == SERVER:
            raise WireError("that name is taken; give each site its own")
        if (wanted := self._config.clients.sites) and greeting.name not in wanted:
            raise WireError("it is not among clients.sites")
        if greeting.fingerprint != self._components.context.fingerprint_at(greeting.introduction.lora_rank).hex():
            raise WireError(
                "it built another model than the server's: their tensors, shapes, dtypes or frozen weights differ; "
                "install the same task code and pretrained weights at both"
            )

    def _turn_away(self, node: int, name: str, reply: Reply, reason: str) -> None:
        """Record why a node couldn't join, and schedule another try if the cause may go away."""
        self.last_problem = f"{name}: {reason}"
        undecided = reply.failure is Failure.AWAITS_APPROVAL
        if self._problems.get(node) != reason:
            self._recorder.notify(Event(self._round, "waiting" if undecided else "refused", name, reason))
        self._problems[node] = reason
        if reply.terms:
            self.hear(name, reply.terms)
        if undecided:
            self._deciding[node] = name
        elif reply.status is Status.FAILED:
            self._failed.add(node)
        if reply.status is Status.FAILED or (reply.status is Status.REFUSED and self._online[node]):
            self._retry_later(node)
        if reply.status is Status.OK:  # otherwise the site knows already
            self._transport.send([Outgoing(node, Instruction(Action.NOTICE, self.plan_digest), reason.encode())])
