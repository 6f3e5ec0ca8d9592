"""From a round's updates to the next global weights, with all the state that this keeps at the server."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from umbel.algorithms import ServerRound, Tensors
from umbel.common.config.hidden_state import AttributeGuard
from umbel.common.errors import UsageError
from umbel.common.model.buffers import move_buffers
from umbel.common.model.layout import Weights, digest
from umbel.common.model.nested import to_device
from umbel.common.storage.state import State
from umbel.common.wire.broadcast import Broadcast
from umbel.server.sites.exchange import Member
from umbel.server.sites.recorder import Event
from umbel.strategies.aggregate import ClearAggregate, RoundAggregate
from umbel.strategies.aggregators import AGGREGATORS, Accumulator, AggregationRound
from umbel.strategies.aggregators.base import Parameters
from umbel.strategies.aggregators.mixing import NearestNeighborMixing
from umbel.strategies.optimizers import ServerOptimizer
from umbel.strategies.session import ServerSession

logger = logging.getLogger(__name__)

_RARELY = 50  # rounds between a site's turns


class ServerUpdate:
    """Runs the aggregator, the algorithm and the server's optimiser, in that order."""

    def __init__(self, session: ServerSession) -> None:
        self._session = session
        self._context = session.context
        self._algorithm = session.context.algorithm
        self._aggregator = AGGREGATORS.build(session.config.strategy, section="strategy")
        self._guard = AttributeGuard(
            self._aggregator, "Define begin_round(self, current), and keep it as tensors in current.state."
        )
        self._optimizer = ServerOptimizer(session.config.strategy)
        self._aggregator_state: dict[str, Tensors] = {"parameters": {}, "buffers": {}}
        self._algorithm_state: Tensors | None = None
        self._epoch = 0  # the round in which the algorithm's state last started afresh
        self._population = ""  # digest of the sites, and their weights, that a coupled state is a sum over
        self._broken = ""  # why that sum no longer holds
        self._members: Sequence[Member] = ()
        self._total_weight: float = 1
        self._summed_weight = 0  # of all the sites, once a secure sum has had them all
        session.on_lost_state = self._lose
        clients = session.config.clients
        if self._algorithm.algorithm.coupled_state and clients.count > _RARELY * clients.cohort:
            turns = clients.count // clients.cohort
            logger.warning(
                "A site takes part once in %d rounds, so %s's state goes stale.", turns, self._algorithm.name
            )

    def begin_round(self, number: int, members: Sequence[Member]) -> None:
        """Bring the algorithm's state up to date with the sites, and set what it broadcasts."""
        if not self._algorithm.acts_at_server:
            return
        if members is not self._members:  # the roster gives the same list until it changes
            self._count(members)
        if self._algorithm_state is not None and self._broken and self._algorithm.algorithm.coupled_state:
            detail = f"{self._algorithm.name}'s state starts afresh everywhere, since {self._broken}"
            self._session.recorder.notify(Event(number, "reset", "", detail))
            self._algorithm_state = None
        self._broken = ""
        server = self.server_round(number)
        if self._algorithm_state is None:
            self._algorithm_state = self._algorithm.server_init(server)
            self._epoch = number
        if self._algorithm.broadcasts:
            parts = self._algorithm.broadcast(self._algorithm_state, server)
            self._session.broadcast(Broadcast(model=self._session.downlink.digest, epoch=self._epoch, parts=parts))

    def new_aggregate(self, number: int) -> ClearAggregate:
        context = self._context
        parameters = Parameters(context.layout, self._session.downlink.reference.vector, context.adapters)
        vectors = AggregationRound(number, dict(self._aggregator_state["parameters"]), parameters)
        buffers = AggregationRound(number, dict(self._aggregator_state["buffers"]))
        server = self.server_round(number)
        return ClearAggregate(self._session.plan, context, server, self._accumulator, vectors, buffers)

    def server_round(self, number: int) -> ServerRound:
        return self._context.server_round(self._session.plan.train, number, self._session.downlink.reference.vector)

    def weigh(self, aggregate: RoundAggregate, *, of: int) -> None:
        """Learn the weight of all `of` sites from a secure sum, where no site tells its own.

        Until a sum has had them all, the missing sites count as average ones, and no coupled state is kept.
        """
        if len(aggregate) == of:
            self._summed_weight = aggregate.weight
        self._total_weight = self._summed_weight or aggregate.weight * of / len(aggregate)
        if not self._summed_weight and self._session.plan.weighting == "examples":
            self._broken = "no sum has yet had all the sites, whose total weight it needs"

    def step(self, weights: Weights, aggregate: RoundAggregate, *, share: float = 1.0) -> Weights:
        """Return the weights after the round. They move by `share` of what the updates ask for."""
        context = self._context
        config = self._session.config
        reference = self._session.downlink.reference
        delta = aggregate.delta()
        if not (isinstance(delta, Tensor) and delta.shape == weights.vector.shape):
            raise UsageError(
                f"strategy.aggregate = {config.strategy.aggregate!r} must give a tensor shaped as an update."
            )
        state = aggregate.states().get("parameters", {})
        delta = self._session.budget.charge_aggregate(aggregate.server.round, delta, state)
        direction = self._direction(delta if share == 1 else share * delta, aggregate).to(weights.vector.dtype)
        del delta  # in float64, it is as large as two models
        forgets = context.sends_patches and not context.downlink.feeds_back
        vector = self._optimizer.step((reference if forgets else weights).vector, direction)
        changes = aggregate.buffer_changes()
        self._keep_aggregator_state(aggregate)
        for site in aggregate.lost_state:
            self._lose(site)
        return Weights(
            vector, reference.buffers if changes is None else move_buffers(reference.buffers, share * changes)
        )

    def state(self) -> State:
        algorithm = {
            "state": self._algorithm_state,
            "epoch": self._epoch,
            "population": self._population,
            "broken": self._broken,
            "summed_weight": self._summed_weight,
        }
        aggregator = {"state": self._aggregator_state}
        return {"optimizer": self._optimizer.state, "algorithm": algorithm, "aggregator": aggregator}

    def restore(self, state: State) -> None:
        device = self._context.device
        self._optimizer.state = state["optimizer"]
        if algorithm := state["algorithm"]:
            self._algorithm_state = to_device(algorithm["state"], device)
            self._epoch = algorithm["epoch"]
            self._population = algorithm["population"]
            self._broken = algorithm["broken"]
            self._summed_weight = algorithm["summed_weight"]
        aggregator = state["aggregator"]
        self._aggregator_state = to_device(aggregator["state"], device)
        if moved := aggregator.get("moved"):  # only a checkpoint that has just been upgraded has this key
            logger.warning(
                "What %s kept in its attributes is now in current.state, as %s. The run goes on exactly only if the "
                "aggregator reads its state from there.",
                type(self._aggregator).__name__,
                ", ".join(moved),
            )

    def _accumulator(self, current: AggregationRound) -> Accumulator:
        if current.parameters and (
            noised := self._context.privacy.at_server(current.round, current.parameters.reference, current.state)
        ):
            return noised
        if faulty := self._session.config.strategy.nearest_neighbor_mixing:
            return NearestNeighborMixing(self._aggregator.begin_round, current, faulty)
        return self._aggregator.begin_round(current)

    def _keep_aggregator_state(self, aggregate: RoundAggregate) -> None:
        self._guard.check()
        for key, state in aggregate.states().items():
            if not all(isinstance(name, str) and isinstance(each, Tensor) for name, each in state.items()):
                raise UsageError(f"{type(self._aggregator).__name__} must keep only named tensors in its state.")
            self._aggregator_state[key] = state

    def _direction(self, delta: Tensor, aggregate: RoundAggregate) -> Tensor:
        if not self._algorithm.updates_server:
            return delta
        assert self._algorithm_state is not None
        privacy = self._context.privacy
        server = replace(aggregate.server, count=len(aggregate), share=aggregate.weight / self._total_weight)
        if privacy.noise_at_server:  # the size of the sample is a secret
            server = replace(server, count=round(privacy.divisor), share=privacy.sample_rate)
        delta = delta.to(server.weights.dtype)
        state, direction = self._algorithm.server_update(self._algorithm_state, delta, aggregate.means(), server)
        self._algorithm_state = state
        return direction

    def _count(self, members: Sequence[Member]) -> None:
        self._members = members
        self._total_weight = sum(member.weight for member in members) or 1
        population = digest([json.dumps([(member.name, member.weight) for member in members]).encode()]).hex()
        if population != self._population:
            self._population = population
            self._summed_weight = 0
            self._broken = "the sites have changed"

    def _lose(self, site: str) -> None:
        self._broken = f"{site} has lost its own"
