"""What every strategy works with: the sites, the downlink, and the asking and collecting of replies."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial, reduce

from flwr.app import Message
from flwr.serverapp import Grid

from umbel.common.config.plans import read_plan
from umbel.common.config.schema import Config
from umbel.common.errors import Outage, RunError
from umbel.common.model.layout import Weights
from umbel.common.seeding import Part
from umbel.common.wire.broadcast import Broadcast
from umbel.common.wire.clock import Clock
from umbel.common.wire.frames import NO_TOKEN, SUM_STEPS, Action, Instruction, Reply, Status
from umbel.privacy.budget import Budget
from umbel.privacy.secure_sum.log import SumLog
from umbel.privacy.terms import Terms
from umbel.server.sites.accepted import Accepted
from umbel.server.sites.downlink import Downlink
from umbel.server.sites.exchange import Call, Exchange, Member
from umbel.server.sites.recorder import Event, RoundRecorder
from umbel.server.sites.roster import Roster, audience, sole_trainer
from umbel.tasks.context import ModelContext

LATE = "it didn't answer in time"
_LAST_CALL_SECONDS = 30


class Resample(RunError):
    """Sites that broke the quorum are out of the run, or must join anew, so the round can be sampled again."""


class ServerSession:
    """Knows who is in the run, what each site holds, and what became of each call."""

    def __init__(
        self,
        config: Config,
        plan: bytes,
        context: ModelContext,
        first: Weights,
        *,
        clock: Clock,
        recorder: RoundRecorder,
        budget: Budget,
        sums: SumLog,
        pulls_singly: bool = False,
    ) -> None:
        self._pulls_singly = pulls_singly
        self.config = config
        self.plan = read_plan(plan)
        self.context = context
        self.clock = clock
        self.recorder = recorder
        self.budget = budget
        self.sums = sums
        self.downlink = Downlink(context, first)
        self.roster = Roster(plan, context, recorder, hear=budget.hear)
        self.accepted = Accepted()
        self.trainers: set[str] = set()  # the sites whose updates are in the model, unless that is a secret
        self.on_lost_state: Callable[[str], None] = lambda site: None
        quorum = config.strategy.quorum
        self.quorum = int(not config.speed.drops) if quorum is None else quorum
        self.least_members = max(1, self.quorum)
        self._gathered = False
        self._unscored: set[tuple[str, str]] = set()
        self.broadcast(None)
        self.open_exchange()

    def gather(self, grid: Grid, number: int) -> list[Member]:
        """Return the sites that can be asked. The first call waits for all of them, and later ones for a quorum."""
        count = self.config.clients.count
        timeout = self.config.strategy.join_timeout
        least = self.least_members
        enough = least if self._gathered else count
        members = self.roster.gather(grid, number, expected=count, enough=enough, timeout=timeout)
        begun = self._gathered or number > 1
        self._gathered = True
        reason = self.roster.last_problem or f"No more connected within strategy.join_timeout ({timeout:g} s)."
        if not begun and len(members) + len(self.roster.without_data) < count:
            # A model of fewer sites than the study names would be another study's result.
            raise RunError(
                f"{len(members)} of the {count} sites of clients.count have joined, and a run starts with all. {reason}"
            )
        if len(members) < least:
            kind = Outage if begun and self.roster.lacks_answers(count) else RunError
            raise kind(f"{len(members)} sites can take part, and a round needs {least}. {reason}")
        return members

    def last_call(self, grid: Grid, number: int) -> list[Member]:
        """Return the sites that are there once the rounds are over, however few they are."""
        count = self.config.clients.count
        enough = 1 if self._gathered else count
        self._gathered = True
        return self.roster.gather(grid, number, expected=count, enough=enough, timeout=_LAST_CALL_SECONDS)

    def audience(self, members: Sequence[Member]) -> tuple[list[Member], dict[str, str]]:
        """Return those of the sites that may be sent the model to score, and for each of the others why not."""
        return audience(members, self.sole_trainer)

    @property
    def sole_trainer(self) -> str | None:
        """The site whose own model the run's is, since no other site's update is in it. Usually None."""
        return sole_trainer(self.config, self.trainers)

    def sample(self, members: Sequence[Member], size: int, *key: Part) -> list[Member]:
        return [members[index] for index in self.context.privacy.sample(len(members), size, *key)]

    def open_exchange(self) -> None:
        """Begin a new set of calls."""
        self.exchange = Exchange(
            self.recorder, self.clock, deadline=self.config.strategy.deadline, singly=self._pulls_singly
        )
        self.refusals = False

    def broadcast(self, broadcast: Broadcast | None) -> None:
        """Set the algorithm's parts that go with each instruction to train from now on."""
        self._broadcast = broadcast
        self._wrap_in([broadcast] if broadcast else [])

    def enclose(self, attempt: int, parts: bytes) -> Broadcast:
        """Put a secure sum's parts around each instruction to train, and the algorithm's, and return the envelope."""
        inner = [self._broadcast] if self._broadcast else []
        envelope = Broadcast(model=inner[0].digest if inner else self.downlink.digest, epoch=attempt, parts=parts)
        self._wrap_in([*inner, envelope])
        return envelope

    def instruction(self, action: Action, number: int, member: Member) -> Instruction:
        model = self._envelopes[-1].digest if self._envelopes and action is Action.TRAIN else self.downlink.digest
        return Instruction(action, self.roster.plan_digest, number, model, self.accepted.token(member.name))

    def ask(self, member: Member, instruction: Instruction) -> Message:
        """Make a call with the least that brings the site to the current weights."""
        if number := self.accepted.round(member.name):
            held: int | None = number - 1
        else:
            held = 0 if member.initial == self.downlink.first_digest else None
        wrap = self._wrap if instruction.action is Action.TRAIN else bytes
        whole = self.downlink.whole
        return self.exchange.ask(member, instruction, wrap(self.downlink.body(held)), lambda: wrap(whole()))

    def ask_to_train(self, members: Sequence[Member], number: int) -> list[Message]:
        """Pay for these sites' updates, and call them."""
        instructions = {member: self.instruction(Action.TRAIN, number, member) for member in members}
        if self.context.privacy.noise_at_site:
            self.budget.charge_calls({member.name: each.token for member, each in instructions.items()})
        return [self.ask(member, instruction) for member, instruction in instructions.items()]

    def good_replies(
        self, number: int, replies: Iterable[Message], also: Status | None = None
    ) -> Iterator[tuple[Call, Reply]]:
        """Yield the replies whose status is OK, or `also`. Every other site that was asked gets an event."""
        for message in replies:
            call, reply = self.exchange.read(message)
            if reply.status is also or self.is_good(number, call, reply):
                yield call, reply
            del message, reply  # or a large one would be held while the next arrives
        for call in self.exchange.calls:
            if not call.answered:
                self._do_without(number, call, LATE)

    def is_good(self, number: int, call: Call, reply: Reply) -> bool:
        """Act on a reply's status, and return whether it is OK."""
        match reply.status:
            case Status.REFUSED:
                self.refusals = True
                self.refuse(number, call.site, reply.reason)
            case Status.NEEDS_PLAN if call.instruction.action in SUM_STEPS:  # its other state may well be whole
                self.roster.greet_again(call.site)
                self.set_aside(number, call.site, "its keys or its roster have changed, and it will join again")
            case Status.NEEDS_PLAN | Status.NEEDS_MODEL:
                self.roster.greet_again(call.site)
                self.accepted.set(call.site, 0, NO_TOKEN)
                self.on_lost_state(call.site)
                self.set_aside(number, call.site, "it has lost its state, and will join again")
            case Status.FAILED | Status.MISSED:
                self._do_without(number, call, reply.reason)
        if call.instruction.action is Action.TRAIN and reply.terms:
            self.budget.hear(call.site, Terms.decode(reply.terms))
        return reply.status is Status.OK

    def accept(self, calls: Iterable[Call]) -> None:
        """Note that these updates were used, so that their sites build on them."""
        for call in calls:
            self.accepted.set(call.site, call.instruction.round, call.instruction.token)

    def refuse(self, number: int, site: str, reason: str) -> None:
        """Take a site out of the run, until it connects anew or its file changes."""
        self.roster.dismiss(site, reason)
        self.roster.last_problem = f"{site}: {reason}"
        self.recorder.notify(Event(number, "refused", site, reason))

    def set_aside(self, number: int, site: str, reason: str) -> None:
        self.roster.last_problem = f"{site}: {reason}"
        self.recorder.notify(Event(number, "set aside", site, reason))

    def note_unscored(self, number: int, site: str, reason: str) -> None:
        if (site, reason) not in self._unscored:  # a site gives the same answer in every round
            self._unscored.add((site, reason))
            self.recorder.notify(Event(number, "unscored", site, reason))

    def require_quorum(self, number: int, used: int, asked: int, *, resample: bool) -> None:
        if used < self.quorum:
            raise (Resample if resample else Outage)(
                f"Round {number} got {used} good updates from {asked} sites, and strategy.quorum is "
                f"{self.quorum}. {self.roster.last_problem}"
            )

    def _wrap_in(self, envelopes: Sequence[Broadcast]) -> None:
        """Set the envelopes of the instructions to train, from the innermost."""
        self._envelopes = envelopes
        wrap = partial(reduce, lambda body, envelope: envelope.wrap(body), envelopes)
        self._wrap: Callable[[bytes], bytes] = cache(wrap) if envelopes else bytes

    def _do_without(self, number: int, call: Call, reason: str) -> None:
        if call.instruction.action is not Action.EVALUATE:
            self.set_aside(number, call.site, reason)
        else:
            self.note_unscored(number, call.site, reason)
