"""Putting a query to the sites, and handling each site that refuses, fails or sends an unusable reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from umbel.common.config.schema import Config
from umbel.common.errors import RunError, WireError
from umbel.common.failures import Failure
from umbel.common.round import AskAgain, Member, MergingSum, Query, Question, Sum
from umbel.common.wire.frames import SUM_STEPS, Instruction, Reply, Status
from umbel.privacy.secure_sum.keys import Violation
from umbel.server.sites.exchange import Call, Exchange
from umbel.server.sites.recorder import Event, RoundRecorder
from umbel.server.sites.roster import Membership
from umbel.transport.base import Transport

Use = Callable[[Call, Reply], None]  # takes in a good reply, or raises `WireError` and keeps nothing of it


class Resample(RunError):
    """Raised to restart a round with a new cohort, because sites that it needed have left the run or must rejoin."""


@dataclass
class Outcome:
    """Which of the sites that were asked a query gave a usable answer, and why the other sites didn't.

    Attributes:
        asked: The number of sites that were asked.
        used: The calls whose answers are in the `Sum`.
        missing: For each site whose answer is not in the `Sum`, the reason in words.
        replies: For each site that refused, failed or was late, the reply that has its status.
        refused: Whether a site has refused the run, and so is out of it.
        problem: Why the secure sum as a whole has failed, if it has.
    """

    asked: int = 0
    used: list[Call] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    replies: dict[str, Reply] = field(default_factory=dict)
    refused: bool = False
    problem: str = ""


class Asker:
    """Sends queries to sites without secure aggregation, and adds their answers to an accumulator (a `Sum`).

    Args:
        config: The run's settings.
        transport: Carries the messages.
        recorder: Gets the size of each message, and an event for each site that fails.
        membership: Knows the run's plan, and is told of sites that refuse the run or have lost their state.

    Attributes:
        deadline: Seconds to wait for a reply, or None for no limit.
        pulls_singly: Whether to fetch one reply at a time from the transport, to save memory with a large model.
        least_sites: The fewest sites with which a round can begin.
    """

    least_sites = 1

    def __init__(self, config: Config, transport: Transport, recorder: RoundRecorder, membership: Membership) -> None:
        self._config = config
        self._transport = transport
        self._recorder = recorder
        self._membership = membership
        self.deadline = config.strategy.deadline
        self.pulls_singly = False

    def ask(self, query: Query, members: Sequence[Member], into: Sum) -> Outcome:
        """Send a query to these sites, wait for all replies, and add the usable ones to the accumulator `into`."""
        exchange = self.new_exchange()
        # A reply that misses a deadline is left out, and its update couldn't be taken out of a partial sum again.
        summed = isinstance(into, MergingSum) and into.can_merge and not self.deadline
        self.send(exchange, query, members, query.question, summed=summed)

        def add(call: Call, reply: Reply) -> None:
            into.add(query.read(call.member, reply))

        return self._collect(exchange, add, Outcome(len(members)), in_order=query.in_order)

    def eligible(self, members: Sequence[Member], number: int) -> Sequence[Member]:
        """Return the sites that can be queried together in a round, which without secure aggregation is all."""
        return members

    def new_exchange(self) -> Exchange:
        return Exchange(self._transport, self._recorder, deadline=self.deadline, singly=self.pulls_singly)

    def instruction(self, query: Query, question: Question) -> Instruction:
        return Instruction(query.action, self._membership.plan_digest, query.round, question.digest, question.accepted)

    def send(
        self,
        exchange: Exchange,
        query: Query,
        members: Sequence[Member],
        question_for: Callable[[Member], Question],
        *,
        summed: bool = False,
    ) -> None:
        """Charge the privacy budget for a query, if it has a cost, and queue a request to each site in `exchange`.

        `summed` lets a simulation add several sites' updates up before they reach the server.
        """
        calls = []
        for member in members:
            question = question_for(member)
            instruction = self.instruction(query, question)
            calls.append(Call(member, query, instruction, question, self._transport.clock.now(), summed=summed))
        query.pay({call.site: call.instruction.token for call in calls})
        for call in calls:
            exchange.open(call)

    def take(self, call: Call, reply: Reply, use: Use, outcome: Outcome, *, number: int) -> None:
        """Pass a site's reply to the callback `use`, or handle its refusal or failure. `outcome` records which."""
        if reply.terms:
            self._membership.hear(call.site, reply.terms)
        if reply.status not in call.query.statuses:
            outcome.replies[call.site] = reply
            self._handle_failure(call, reply, outcome, number)
            return
        try:
            use(call, reply)
        except (WireError, Violation) as error:
            self._do_without(call, f"its reply can't be used: {error}", outcome, number)
        else:
            outcome.used.append(call)

    def refuse(self, number: int, site: str, reason: str, outcome: Outcome) -> None:
        """Take a site out of the run and log why. The site can rejoin after a restart or a change to its site.toml."""
        self._membership.dismiss(site, reason)
        self._membership.last_problem = f"{site}: {reason}"
        self._recorder.notify(Event(number, "refused", site, reason))
        outcome.missing[site] = reason
        outcome.refused = True

    def _collect(self, exchange: Exchange, use: Use, outcome: Outcome, *, in_order: bool = True) -> Outcome:
        for call, reply in exchange.in_order() if in_order else exchange.as_they_arrive():
            try:
                self.take(call, reply, use, outcome, number=call.instruction.round)
            except AskAgain:
                self.send(exchange, call.query, [call.member], call.query.question)
            del reply  # so that a large reply is freed before the next one arrives
        return outcome

    def _handle_failure(self, call: Call, reply: Reply, outcome: Outcome, number: int) -> None:
        if reply.failure is Failure.AHEAD:
            self._membership.on_ahead(call.site)
        match reply.status:
            case Status.REFUSED if call.query.failure_event != "undelivered":  # by then the run is over
                self.refuse(number, call.site, reply.reason, outcome)
            case Status.NEEDS_PLAN if call.instruction.action in SUM_STEPS:  # its training state is probably intact
                self._membership.greet_again(call.site)
                self._do_without(call, "its keys or its roster have changed, and it will join again", outcome, number)
            case Status.NEEDS_PLAN | Status.NEEDS_MODEL:
                self._membership.forget(call.site)
                self._do_without(call, "it has lost its state, and will join again", outcome, number)
            case Status.NO_DATA:
                self._do_without(call, "it has no examples for this", outcome, number)
            case _:
                self._do_without(call, reply.reason, outcome, number)

    def _do_without(self, call: Call, reason: str, outcome: Outcome, number: int) -> None:
        """Record why a site gave no usable answer, and log that as an event if the query names a `failure_event`."""
        outcome.missing[call.site] = reason
        match call.query.failure_event:
            case "unscored":  # logged once, since the same reason would recur in every evaluation
                self._recorder.notify_once(Event(number, "unscored", call.site, reason))
            case "set aside" | "undelivered" as kind:
                self._membership.last_problem = f"{call.site}: {reason}"
                self._recorder.notify(Event(number, kind, call.site, reason))
