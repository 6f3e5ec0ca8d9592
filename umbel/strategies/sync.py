"""Synchronous rounds as a Flower Strategy."""

import logging
from collections.abc import Iterable, Iterator

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from umbel.common.binary import Reader, to_bytes
from umbel.common.config import Config, Plan
from umbel.common.errors import RunError, WireError
from umbel.common.layout import Weights
from umbel.common.privacy.ledger import Ledger
from umbel.common.privacy.mechanism import PrivateSum
from umbel.common.privacy.randomness import SecureGenerator, privacy_key
from umbel.common.seeding import numpy_generator
from umbel.common.state import State
from umbel.common.wire import NO_TOKEN, Action, Instruction, Reply, Status
from umbel.strategies.aggregators import AGGREGATORS, Accumulator
from umbel.strategies.budget import EVERYONE, Budget
from umbel.strategies.downlink import Downlink
from umbel.strategies.exchange import Call, Exchange, Member
from umbel.strategies.journal import Event, Journal
from umbel.strategies.roster import Roster
from umbel.strategies.updates import FigureMeans, ServerOptimizer, move_buffers, open_update
from umbel.tasks.blueprint import Blueprint

logger = logging.getLogger(__name__)


class Resample(RunError):
    """Refusals broke the quorum. Those sites are out of the run, so the round can be sampled again."""


class SyncStrategy(Strategy):
    """Asks a sample of sites, waits for them, and takes one server step.

    Flower's own `start` can drive it. Umbel's ServerApp calls the same methods and gathers replies with `collect`,
    which streams them, and it saves `state` after each round.
    """

    def __init__(
        self,
        config: Config,
        plan: Plan,
        blueprint: Blueprint,
        first: Weights,
        *,
        journal: Journal,
        ledger: Ledger | None,
    ) -> None:
        self._config, self._plan, self._blueprint, self._journal = config, plan, blueprint, journal
        self._aggregator = AGGREGATORS.build(config.strategy, section="strategy")
        self._optimizer = ServerOptimizer(config.strategy)
        self._downlink = Downlink(blueprint, first)
        self._roster = Roster(plan, blueprint.fingerprint, journal)
        self._exchange = Exchange(journal, deadline=None)
        self._weights, self._refusals = first, False
        self._accepted: dict[str, tuple[int, str]] = {}  # for each site, the round and token of its last used update
        self._quorum, self._gathered = config.strategy.quorum or 1, False
        self.budget = Budget(plan, ledger) if ledger else None
        self._central_budget = self.budget if plan.privacy.unit == "client" else None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if self._central_budget:
            self._central_budget.require({EVERYONE: "next"})
        self._weights = self.unpack(arrays)
        self._downlink.publish(server_round - 1, self._weights)
        cohort = self._sample(server_round, self.gather(grid, server_round))
        instructions = {member: self._instruction(Action.TRAIN, server_round, member) for member in cohort}
        if self.budget and not self._central_budget:
            self.budget.charge({member.name: instruction.token.hex() for member, instruction in instructions.items()})
        return self._ask(instructions)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        blueprint, reference = self._blueprint, self._downlink.reference
        context = blueprint.context(reference)
        vectors, buffers, figures = self._begin(server_round), self._aggregator.begin(), FigureMeans()
        accepted = {}
        for call, reply in self._good(server_round, replies):
            try:
                update, changes = open_update(reply, blueprint, context)
            except WireError as error:
                self._set_aside(server_round, call.site, f"its update can't be used: {error}")
                continue
            weight = reply.examples if self._plan.weighting == "examples" else 1
            vectors.add(update, weight)
            if changes is not None:
                buffers.add(changes, weight)
            figures.add(reply.figures, weight)
            accepted[call.site] = server_round, call.instruction.token.hex()
        asked = len(self._exchange.calls)
        if len(accepted) < self._quorum and not self._central_budget:
            raise (Resample if self._refusals else RunError)(
                f"Round {server_round} got {len(accepted)} good updates from {asked} sites, and strategy.quorum is "
                f"{self._quorum}. {self._roster.last_problem}"
            )
        aggregate = vectors.result()
        if self._central_budget:
            self._central_budget.charge_aggregate(server_round, aggregate)
        if blueprint.sites_keep_state:
            self._accepted |= accepted
        forgets = blueprint.downlink.lossy and not blueprint.downlink.feeds_back(self._plan.downlink)
        moved = blueprint.sends_buffers and reference.buffers
        weights = Weights(
            self._optimizer.step((reference if forgets else self._weights).vector, aggregate),
            move_buffers(reference.buffers, buffers.result()) if moved else reference.buffers,
        )
        named = {name if name in ("lr", "cosine") else f"train_{name}": mean for name, mean in figures.result().items()}
        return self.pack(weights), MetricRecord({"clients": len(accepted), "set_aside": asked - len(accepted), **named})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if not self._config.evaluate.sites:
            return self._ask({})
        self._downlink.publish(server_round, self.unpack(arrays))
        members = self.gather(grid, server_round)
        return self._ask({member: self._instruction(Action.EVALUATE, server_round, member) for member in members})

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        figures = FigureMeans()
        for _, reply in self._good(server_round, replies):
            figures.add(reply.figures, reply.examples)
        return MetricRecord({f"site_{name}": mean for name, mean in figures.result().items()})

    def summary(self) -> None:
        logger.info("Synchronous rounds: %s", self._config.strategy.table())

    def gather(self, grid: Grid, number: int) -> list[Member]:
        """The sites that can be asked. The first call waits for all of them, and later ones for a quorum."""
        count, timeout = self._config.clients.count, self._config.strategy.join_timeout
        enough = self._quorum if self._gathered else count
        members = self._roster.gather(grid, number, expected=count, enough=enough, timeout=timeout)
        self._gathered = True
        if len(members) < self._quorum:
            reason = self._roster.last_problem or f"No more connected within strategy.join_timeout ({timeout:g} s)."
            raise RunError(f"{len(members)} sites can take part, and a round needs {self._quorum}. {reason}")
        return members

    def collect(self, grid: Grid) -> Iterator[Message]:
        """Send the messages that were last configured, and stream their replies."""
        return self._exchange.collect(grid, self._downlink.body)

    def pack(self, weights: Weights) -> ArrayRecord:
        raw = to_bytes(weights.vector) + self._blueprint.layout.pack_buffers(weights.buffers)
        return ArrayRecord({"weights": Array("uint8", (len(raw),), "umbel", raw)})

    def unpack(self, arrays: ArrayRecord) -> Weights:
        layout, reader = self._blueprint.layout, Reader(arrays["weights"].data, self._blueprint.device)
        return Weights(reader.tensor(layout.size, layout.dtype), layout.unpack_buffers(reader))

    def state(self) -> State:
        return {
            "accepted": self._accepted,
            "optimizer": self._optimizer.state,
            "downlink": self._downlink.state(),
            "releases": self.budget.releases if self.budget else 0,
        }

    def restore(self, state: State) -> None:
        self._accepted = {site: (number, token) for site, (number, token) in state["accepted"].items()}
        self._optimizer.state = state["optimizer"]
        self._downlink.restore(state["downlink"])
        if self.budget:
            self.budget.verify(state["releases"])

    def _sample(self, number: int, members: list[Member]) -> list[Member]:
        if self._central_budget:
            rate = self._central_budget.mechanism.sample_rate
            chosen = SecureGenerator(privacy_key(self._plan, number), "sample").poisson_sample(len(members), rate)
        else:
            size = min(self._config.clients.per_round or len(members), len(members))
            chosen = sorted(
                numpy_generator(self._plan.seed, number, "sample").choice(len(members), size, replace=False)
            )
        return [members[index] for index in chosen]

    def _begin(self, number: int) -> Accumulator:
        if not self._central_budget:
            return self._aggregator.begin()
        noise = SecureGenerator(privacy_key(self._plan, number), "noise")
        return PrivateSum(self._central_budget.mechanism, noise, self._weights.vector)

    def _instruction(self, action: Action, number: int, member: Member) -> Instruction:
        token = bytes.fromhex(self._accepted[member.name][1]) if member.name in self._accepted else NO_TOKEN
        return Instruction(action, self._roster.plan_digest, number, self._downlink.digest, token)

    def _ask(self, instructions: dict[Member, Instruction]) -> list[Message]:
        self._exchange = Exchange(self._journal, deadline=self._config.strategy.deadline)
        self._refusals = False
        return [
            self._exchange.ask(member, instruction, self._downlink.body(self._held(member)))
            for member, instruction in instructions.items()
        ]

    def _held(self, member: Member) -> int | None:
        """The version of the global weights that the site has."""
        if member.name in self._accepted:
            return self._accepted[member.name][0] - 1
        return 0 if member.initial == self._downlink.first_digest else None

    def _good(self, number: int, replies: Iterable[Message]) -> Iterator[tuple[Call, Reply]]:
        """The replies with status OK. Every other site that was asked is named in the journal."""
        for message in replies:
            call, reply = self._exchange.read(message)
            match reply.status:
                case Status.OK:
                    yield call, reply
                case Status.REFUSED:
                    self._refusals = True
                    self._roster.dismiss(call.site)
                    self._roster.last_problem = f"{call.site}: {reply.reason}"
                    self._journal.notify(Event(number, "refused", call.site, reply.reason))
                case Status.NEEDS_PLAN | Status.NEEDS_MODEL:
                    self._roster.greet_again(call.site)
                    self._accepted.pop(call.site, None)
                    self._set_aside(number, call.site, "it has lost its state, and will join again")
                case Status.FAILED:
                    self._set_aside(number, call.site, reply.reason)
        for call in self._exchange.calls:
            if not call.answered:
                self._set_aside(number, call.site, "it didn't answer in time")

    def _set_aside(self, number: int, site: str, reason: str) -> None:
        self._roster.last_problem = f"{site}: {reason}"
        self._journal.notify(Event(number, "set aside", site, reason))
