"""Training at the server: from a round's updates to the next global weights, with all the state that this keeps."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from umbel.algorithms import ServerRound, Tensors
from umbel.common.config.hidden_state import AttributeGuard
from umbel.common.errors import UsageError
from umbel.common.model.buffers import move_buffers
from umbel.common.model.layout import Weights, digest
from umbel.common.model.nested import to_device
from umbel.common.round import Member, Question, enclosure
from umbel.common.storage.state import State
from umbel.queries.evaluate import ScoredModel
from umbel.queries.train import Train
from umbel.server.sites.federation import Federation
from umbel.server.sites.recorder import Event
from umbel.strategies.aggregators import AGGREGATORS, Accumulator, AggregationRound
from umbel.strategies.aggregators.base import Parameters
from umbel.strategies.aggregators.mixing import NearestNeighborMixing
from umbel.strategies.learners.base import ServerLearner
from umbel.strategies.learners.update_sums import ClearUpdateSum, Tap, UpdateSum
from umbel.strategies.optimizers import ServerOptimizer
from umbel.tasks.lora import in_turn

logger = logging.getLogger(__name__)

_STALE_ROUNDS = 50  # warn if a site's part of a coupled state, such as SCAFFOLD's, is updated more rarely than this


class Training(ServerLearner):
    """The server's side of federated training, which turns the sites' updates into the next global weights.

    It runs the aggregator, the algorithm's server update and the server's optimiser, in that order.

    Args:
        federation: The run's sites.
        taps: A simulation's colluding attack and observers, which get each update before the aggregator does.

    Attributes:
        broadcast: Adds to a question the tensors that the algorithm sends the sites in this round, if it sends any.
    """

    def __init__(self, federation: Federation, taps: Sequence[Tap]) -> None:
        self._federation = federation
        self._context = federation.components.context
        self._algorithm = self._context.algorithm
        self._taps = taps
        self.broadcast: Callable[[Question], Question] | None = None
        self._aggregator = AGGREGATORS.build(federation.config.strategy, section="strategy")
        self._guard = AttributeGuard(
            self._aggregator, "Define begin_round(self, current), and keep it as tensors in current.state."
        )
        # Each turn has its own optimiser, so that no momentum moves the weights that rest, or fades while they do.
        self._optimizers = [ServerOptimizer(federation.config.strategy) for _ in self._context.turns]
        self._aggregator_state: dict[str, Tensors] = {"parameters": {}, "buffers": {}}
        self._algorithm_state: Tensors | None = None
        self._epoch = 0  # the round in which the algorithm's state last started afresh
        self._population = ""  # digest of the sites, and their weights, that a coupled state is a sum over
        self._broken = ""  # why the coupled state must be reset in the next round, if it must
        self._members: Sequence[Member] = ()
        self._ranks: dict[str, int] = {}  # each site's own, under `lora.ranks`
        self._total_weight: float = 1
        self._summed_weight = 0  # the total weight of all the sites, known once one secure sum has included them all
        federation.roster.on_lost_state = self._lose
        clients = federation.config.clients
        if self._algorithm.algorithm.coupled_state and clients.taking_part > _STALE_ROUNDS * clients.cohort:
            gap = clients.taking_part // clients.cohort
            message = f"A site takes part once in {gap} rounds, so {self._algorithm.name}'s state goes stale."
            logger.warning(message, extra={"code": "stale-state"})

    def begin_round(self, number: int, members: Sequence[Member]) -> None:
        """Prepare the federated algorithm's server state, and the extra tensors that it sends the sites in this round.

        A state that is a sum over the sites, such as SCAFFOLD's, is reset if the sites change or one has lost its part.
        """
        if full := self._context.config.lora.ranks and self._context.config.lora.rank:
            self._ranks = {member.name: member.introduction.lora_rank or full for member in members}
        if not self._algorithm.acts_at_server:
            return
        if members is not self._members:  # the roster gives the same list until it changes
            self._count(members)
        if self._algorithm_state is not None and self._broken and self._algorithm.algorithm.coupled_state:
            detail = f"{self._algorithm.name}'s state starts afresh everywhere, since {self._broken}"
            self._federation.recorder.notify(Event(number, "reset", "", detail))
            self._algorithm_state = None
        self._broken = ""
        server = self._server_round(number)
        if self._algorithm_state is None:
            self._algorithm_state = self._algorithm.server_init(server)
            self._epoch = number
        if self._algorithm.broadcasts:
            parts = self._algorithm.broadcast(self._algorithm_state, server)
            self.broadcast = enclosure(parts, self._epoch)

    def query(self, number: int) -> Train:
        return Train(self._federation, number, self._federation.downlink.reference, self.broadcast)

    def new_sum(self, number: int) -> ClearUpdateSum:
        context = self._context
        server = self._server_round(number)
        parameters = Parameters(context.layout, server.weights, context.adapters)
        vectors = AggregationRound(number, dict(self._aggregator_state["parameters"]), parameters, ranks=self._ranks)
        buffers = AggregationRound(number, dict(self._aggregator_state["buffers"]))
        for tap in self._taps:
            tap.begin_round(server)
        return ClearUpdateSum(self._federation, server, self._accumulator, (vectors, buffers), self._taps)

    def scored_model(self, number: int, model: ScoredModel) -> ScoredModel:
        """Return a builder of evaluation requests that adds the algorithm's extra tensors, if sites need them to score.

        They do if the algorithm itself chooses the model that a site evaluates, such as a personalised one.
        """
        if not (self._algorithm.picks_scored_model and self._algorithm.broadcasts):
            return model
        assert self._algorithm_state is not None
        parts = self._algorithm.broadcast(self._algorithm_state, self._server_round(number + 1))
        enclose = enclosure(parts, self._epoch)
        return lambda site: enclose(model(site))

    def step(self, weights: Weights, total: UpdateSum, *, share: float = 1.0) -> Weights:
        """Return the next global weights, after a server step along the round's aggregated update times `share`."""
        federation = self._federation
        components = federation.components
        reference = federation.downlink.reference
        delta = total.delta()
        if not (isinstance(delta, Tensor) and delta.shape == weights.vector.shape):
            name = federation.config.strategy.aggregate
            raise UsageError(f"strategy.aggregate = {name!r} must give a vector like an update.", code="not-a-vector")
        delta = federation.budget.charge_aggregate(total.server.round, delta, total.states().get("parameters", {}))
        aggregate = delta.clone() if self._taps else None
        direction = self._direction(delta if share == 1 else share * delta, total).to(weights.vector.dtype)
        del delta  # in float64, it is as large as two models
        forgets = components.sends_patches and not components.downlink.feeds_back
        vector = (reference if forgets else weights).vector
        portion = self._context.portion(total.server.round)  # any noise outside it is dropped here
        stepped = in_turn(self._optimizers, total.server.round).step(portion.take(vector), portion.take(direction))
        vector = portion.put(stepped, into=vector)
        changes = total.buffer_changes()
        self._keep_aggregator_state(total)
        for site in total.lost_state:
            self._lose(site)
        buffers = reference.buffers if changes is None else move_buffers(reference.buffers, share * changes)
        following = Weights(vector, buffers)
        if aggregate is not None:
            for tap in self._taps:
                total.extra_metrics |= tap.after_step(aggregate, following)
        return following

    def state(self) -> State:
        algorithm = {
            "state": self._algorithm_state,
            "epoch": self._epoch,
            "population": self._population,
            "broken": self._broken,
            "summed_weight": self._summed_weight,
        }
        aggregator = {"state": self._aggregator_state}
        taps = {tap.name: tap.state for tap in self._taps}
        first, *later = (optimizer.state for optimizer in self._optimizers)
        optimizers = {"optimizer": first, "optimizer_later_turns": later}
        return {**optimizers, "algorithm": algorithm, "aggregator": aggregator, "taps": taps}

    def restore(self, state: State) -> None:
        device = self._context.device
        saved = [state["optimizer"], *state.get("optimizer_later_turns", [])]
        for optimizer, own in zip(self._optimizers, saved, strict=True):
            optimizer.state = own
        if algorithm := state["algorithm"]:
            self._algorithm_state = to_device(algorithm["state"], device)
            self._epoch = algorithm["epoch"]
            self._population = algorithm["population"]
            self._broken = algorithm["broken"]
            self._summed_weight = algorithm["summed_weight"]
        for tap in self._taps:
            tap.state = to_device(state["taps"].get(tap.name, {}), device)
        aggregator = state["aggregator"]
        self._aggregator_state = to_device(aggregator["state"], device)
        if moved := aggregator.get("moved"):  # only a checkpoint that has just been upgraded has this key
            logger.warning(
                "What %s kept in its attributes is now in current.state, as %s. The run goes on exactly only if the "
                "aggregator reads its state from there.",
                type(self._aggregator).__name__,
                ", ".join(moved),
                extra={"code": "aggregator-state-moved"},
            )

    def _server_round(self, number: int) -> ServerRound:
        federation = self._federation
        return federation.components.server_round(federation.plan.train, number, federation.downlink.reference.vector)

    def _accumulator(self, current: AggregationRound) -> Accumulator:
        """Return the accumulator for a round's updates: the aggregator's, or a noised sum if the server adds noise."""
        if current.parameters and (
            noised := self._context.privacy.at_server(current.round, current.parameters.reference, current.state)
        ):
            return noised
        if faulty := self._federation.config.strategy.nearest_neighbor_mixing:
            return NearestNeighborMixing(self._aggregator.begin_round, current, faulty)
        return self._aggregator.begin_round(current)

    def _keep_aggregator_state(self, total: UpdateSum) -> None:
        self._guard.check()
        for key, state in total.states().items():
            if not all(isinstance(name, str) and isinstance(each, Tensor) for name, each in state.items()):
                problem = f"{type(self._aggregator).__name__} must keep only named tensors in its state."
                raise UsageError(problem, code="not-named-tensors")
            self._aggregator_state[key] = state

    def _direction(self, delta: Tensor, total: UpdateSum) -> Tensor:
        """Pass the aggregated update through the algorithm's `server_update`, and return the step's direction."""
        if not self._algorithm.updates_server:
            return delta
        assert self._algorithm_state is not None
        count, share = self._context.privacy.public_sample(len(total.used), total.weight / self._total_weight)
        server = replace(total.server, count=count, share=share)
        delta = delta.to(server.weights.dtype)
        state, direction = self._algorithm.server_update(self._algorithm_state, delta, total.means(), server)
        self._algorithm_state = state
        return direction

    def _count(self, members: Sequence[Member]) -> None:
        """Recompute the sites' total aggregation weight and, if they changed, mark the algorithm's state stale."""
        self._members = members
        weights = self._federation.weights_of(members)
        self._total_weight = sum(weight for _, weight in weights) or 1
        population = digest([json.dumps(weights).encode()]).hex()
        if population != self._population:
            self._population = population
            self._summed_weight = 0
            self._broken = "the sites have changed"

    def _lose(self, site: str) -> None:
        self._broken = f"{site} has lost its own"
