"""What Umbel's Flower strategies share: the sites, the downlink, evaluation, and the checks on a reply."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from umbel.common.config.schema import Config, Plan
from umbel.common.errors import RunError
from umbel.common.model.buffers import move_buffers
from umbel.common.model.layout import Weights
from umbel.common.protocol.binary import Reader, to_bytes
from umbel.common.protocol.clock import Clock
from umbel.common.protocol.wire import NO_TOKEN, Action, Instruction, Reply, Status
from umbel.common.seeding import Part, numpy_generator
from umbel.common.storage.state import State
from umbel.privacy.budget import Budget
from umbel.privacy.terms import Terms
from umbel.strategies.accepted import Accepted
from umbel.strategies.aggregate import RoundAggregate
from umbel.strategies.aggregators import AGGREGATORS
from umbel.strategies.aggregators.base import Accumulator, Parameters
from umbel.strategies.downlink import Downlink
from umbel.strategies.exchange import Call, Exchange, Member
from umbel.strategies.recorder import Event, RoundRecorder
from umbel.strategies.roster import Roster
from umbel.strategies.updates import MetricMeans, ServerOptimizer
from umbel.tasks.context import ModelContext

logger = logging.getLogger(__name__)

LATE = "it didn't answer in time"


class Resample(RunError):
    """Refusals broke the quorum. Those sites are out of the run, so the round can be sampled again."""


class BaseStrategy(Strategy):
    """A subclass writes `configure_train` and `aggregate_train`. A round is one step of the server.

    Umbel's ServerApp calls Flower's methods, gathers the replies with `collect`, which streams them, and saves `state`
    and the changes to `accepted` after each round.
    """

    def __init__(
        self,
        config: Config,
        plan: Plan,
        context: ModelContext,
        first: Weights,
        *,
        clock: Clock,
        recorder: RoundRecorder,
        budget: Budget | None,
    ) -> None:
        self._config = config
        self._plan = plan
        self._context = context
        self._clock = clock
        self._recorder = recorder
        self._aggregator = AGGREGATORS.build(config.strategy, section="strategy")
        self._optimizer = ServerOptimizer(config.strategy)
        self._downlink = Downlink(context, first)
        self._roster = Roster(plan, context, recorder, hear=budget.hear if budget else None)
        self._weights = first
        self._gathered = False
        self.accepted = Accepted()
        self._unscored = set[tuple[str, str]]()
        self._quorum = config.strategy.quorum if config.strategy.quorum is not None else int(not config.speed.drops)
        self.budget = budget
        self._open_exchange()
        self._prepare()

    @abstractmethod
    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """The next weights, and the round's figures."""

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        members = []
        if self._config.evaluate.sites:
            self._downlink.publish(server_round, self.unpack(arrays))
            members = self.gather(grid, server_round)
        self._open_exchange()
        return [self._ask(member, self._instruction(Action.EVALUATE, server_round, member)) for member in members]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        metrics = MetricMeans()
        for _, reply in self._good(server_round, replies):
            metrics.add(reply.metrics, reply.examples)
        return MetricRecord({f"site_{name}": mean for name, mean in metrics.result().items()})

    def summary(self) -> None:
        logger.info("Strategy: %s", self._config.strategy.table())

    def gather(self, grid: Grid, number: int) -> list[Member]:
        """The sites that can be asked. The first call waits for all of them, and later ones for a quorum."""
        count = self._config.clients.count
        timeout = self._config.strategy.join_timeout
        least = max(1, self._quorum)
        members = self._roster.gather(
            grid, number, expected=count, enough=least if self._gathered else count, timeout=timeout
        )
        self._gathered = True
        if len(members) < least:
            reason = self._roster.last_problem or f"No more connected within strategy.join_timeout ({timeout:g} s)."
            raise RunError(f"{len(members)} sites can take part, and a round needs {least}. {reason}")
        return members

    def collect(self, grid: Grid) -> Iterator[Message]:
        """Send the messages that were last configured, and stream their replies."""
        return self._exchange.collect(grid)

    def pack(self, weights: Weights) -> ArrayRecord:
        raw = to_bytes(weights.vector) + self._context.layout.pack_buffers(weights.buffers)
        return ArrayRecord({"weights": Array("uint8", (len(raw),), "umbel", raw)})

    def unpack(self, arrays: ArrayRecord) -> Weights:
        layout = self._context.layout
        reader = Reader(arrays["weights"].data, self._context.device)
        return Weights(reader.tensor(layout.size, layout.dtype), layout.unpack_buffers(reader))

    def state(self) -> State:
        return {
            "optimizer": self._optimizer.state,
            "downlink": self._downlink.state(),
            "releases": self.budget.releases if self.budget else 0,
        }

    def restore(self, state: State) -> None:
        self._optimizer.state = state["optimizer"]
        self._downlink.restore(state["downlink"])
        if self.budget:
            self.budget.verify(state["releases"])

    def _prepare(self) -> None:
        """Set up what a subclass keeps of its own."""

    def _publish(self, number: int, arrays: ArrayRecord) -> None:
        self._weights = self.unpack(arrays)
        self._downlink.publish(number - 1, self._weights)

    def _sample(self, members: Sequence[Member], size: int, *key: Part) -> list[Member]:
        generator = numpy_generator(self._plan.seed, *key, "sample")
        return [members[index] for index in sorted(generator.choice(len(members), min(size, len(members)), False))]

    def _tally(self, vectors: Accumulator | None = None) -> RoundAggregate:
        parameters = Parameters(self._context.layout, self._downlink.reference.vector, self._context.adapters)
        return RoundAggregate(
            self._plan, vectors or self._aggregator.begin_parameters(parameters), self._aggregator.begin()
        )

    def _open_exchange(self) -> None:
        self._exchange = Exchange(self._recorder, self._clock, deadline=self._config.strategy.deadline)
        self._refusals = False

    def _instruction(self, action: Action, number: int, member: Member) -> Instruction:
        token = self.accepted.token(member.name)
        return Instruction(action, self._roster.plan_digest, number, self._downlink.digest, token)

    def _ask(self, member: Member, instruction: Instruction) -> Message:
        """Make a call with the least that brings the site to the current weights."""
        if number := self.accepted.round(member.name):
            held: int | None = number - 1
        else:
            held = 0 if member.initial == self._downlink.first_digest else None
        return self._exchange.ask(member, instruction, self._downlink.body(held), self._downlink.whole)

    def _good(
        self, number: int, replies: Iterable[Message], also: Status | None = None
    ) -> Iterator[tuple[Call, Reply]]:
        """The replies whose status is OK, or `also`. Every other site that was asked is named in the journal."""
        for message in replies:
            call, reply = self._exchange.read(message)
            if reply.status is also or self._is_good(number, call, reply):
                yield call, reply
        for call in self._exchange.calls:
            if not call.answered:
                self._do_without(number, call, LATE)

    def _is_good(self, number: int, call: Call, reply: Reply) -> bool:
        match reply.status:
            case Status.REFUSED:
                self._refusals = True
                self._roster.dismiss(call.site)
                self._roster.last_problem = f"{call.site}: {reply.reason}"
                self._recorder.notify(Event(number, "refused", call.site, reply.reason))
            case Status.NEEDS_PLAN | Status.NEEDS_MODEL:
                self._roster.greet_again(call.site)
                self.accepted.set(call.site, 0, NO_TOKEN)
                self._set_aside(number, call.site, "it has lost its state, and will join again")
            case Status.FAILED | Status.MISSED:
                self._do_without(number, call, reply.reason)
        if self.budget and call.instruction.action is Action.TRAIN and (terms := Terms.in_metrics(reply.metrics)):
            self.budget.hear(call.site, terms)
        return reply.status is Status.OK

    def _accept(self, calls: Iterable[Call]) -> None:
        for call in calls:
            self.accepted.set(call.site, call.instruction.round, call.instruction.token)

    def _do_without(self, number: int, call: Call, reason: str) -> None:
        if call.instruction.action is not Action.EVALUATE:
            self._set_aside(number, call.site, reason)
        elif (call.site, reason) not in self._unscored:  # a site's policy gives the same answer in every round
            self._unscored.add((call.site, reason))
            self._recorder.notify(Event(number, "unscored", call.site, reason))

    def _set_aside(self, number: int, site: str, reason: str) -> None:
        self._roster.last_problem = f"{site}: {reason}"
        self._recorder.notify(Event(number, "set aside", site, reason))

    def _require_quorum(self, number: int, tally: RoundAggregate, asked: int, *, resample: bool) -> None:
        if len(tally) < self._quorum:
            raise (Resample if resample else RunError)(
                f"Round {number} got {len(tally)} good updates from {asked} sites, and strategy.quorum is "
                f"{self._quorum}. {self._roster.last_problem}"
            )

    def _step(self, aggregate: Tensor, tally: RoundAggregate) -> Weights:
        """The weights after the server's optimiser has taken `aggregate`."""
        context = self._context
        reference = self._downlink.reference
        forgets = context.sends_patches and not context.downlink.feeds_back(self._plan.downlink)
        moved = context.sends_buffers and reference.buffers
        return Weights(
            self._optimizer.step((reference if forgets else self._weights).vector, aggregate),
            move_buffers(reference.buffers, tally.buffers.result()) if moved else reference.buffers,
        )

    def _conclude(self, weights: Weights, tally: RoundAggregate, ended: int) -> tuple[ArrayRecord, MetricRecord]:
        self._recorder.participation = tally.used
        return self.pack(weights), tally.metrics(ended=ended)
