"""What Umbel's strategies share: Flower's `Strategy` interface, the evaluation at the sites, and the saved state."""

import logging
from abc import abstractmethod
from collections.abc import Iterable

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from umbel.common.model.layout import Weights
from umbel.common.storage.state import State
from umbel.common.wire.binary import Reader, to_bytes
from umbel.queries.evaluate import Evaluate
from umbel.server.sites.asker import Outcome
from umbel.server.sites.federation import Federation
from umbel.server.sites.scores import score_at_sites
from umbel.strategies.learners.base import RoundSum, ServerLearner

logger = logging.getLogger(__name__)

Metrics = dict[str, float]


class BaseStrategy(Strategy):
    """The base of the strategies, which decide when sites are asked and when a round is over.

    A subclass implements `play_round`. Each is also a Flower strategy, so Flower's `Strategy.start` can drive it. A
    round may need several exchanges of messages, as a secure sum does, but Flower's loop makes only one. So the
    `configure_` methods return no messages, and the `aggregate_` methods ask the sites through the federation.

    Args:
        federation: The run's sites.
        learner: Builds each round's query, and turns the sum of the answers into the next weights.
    """

    def __init__(self, federation: Federation, learner: ServerLearner) -> None:
        self.federation = federation
        self.learner = learner
        self._config = federation.config

    @abstractmethod
    def play_round(self, number: int, weights: Weights) -> tuple[Weights, Metrics]:
        """Play round `number` from the global `weights`, and return the next weights and the round's metrics."""

    def evaluate_at_sites(self, number: int, weights: Weights) -> Metrics:
        """Return the `site_*` metrics of the weights after round `number`, or {} if `evaluate.sites` is off."""
        if not self._config.evaluate.sites:
            return {}
        federation = self.federation
        federation.downlink.publish(number, weights)
        members, _ = federation.audience(federation.gather(number))
        model = self.learner.scored_model(number, federation.current_model)
        scores = score_at_sites(federation, Evaluate, number, model, members)
        return {f"site_{name}": value for name, value in scores.combined().items()}

    def state(self) -> State:
        """Return what a checkpoint must hold, beside the weights, for the next round to be the same after a resume."""
        federation = self.federation
        return {**self.learner.state(), "downlink": federation.downlink.state(), "releases": federation.budget.releases}

    def restore(self, state: State) -> None:
        self.learner.restore(state)
        self.federation.downlink.restore(state["downlink"])
        self.federation.budget.verify(state["releases"])

    def _record(self, total: RoundSum, outcome: Outcome) -> Metrics:
        """Note whose updates the round has used, and return the round's metrics."""
        federation = self.federation
        federation.recorder.participation = total.used
        if federation.components.context.privacy.publishes("sample"):
            federation.trainers.update(each.site for each in total.used)
        return {"clients": len(total.used), "set_aside": outcome.asked - len(total.used), **total.metrics()}

    # Flower's interface.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._given = self.unpack(arrays)
        return []

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        weights, metrics = self.play_round(server_round, self._given)
        return self.pack(weights), MetricRecord(dict(metrics))

    configure_evaluate = configure_train

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        return MetricRecord(dict(self.evaluate_at_sites(server_round, self._given)))

    def summary(self) -> None:
        logger.info("Strategy: %s", self._config.strategy.table())

    def pack(self, weights: Weights) -> ArrayRecord:
        """Return the weights as Flower's record, in one array of bytes, since Flower's own arrays lack bfloat16."""
        raw = to_bytes(weights.vector) + self.federation.components.context.layout.pack_buffers(weights.buffers)
        return ArrayRecord({"weights": Array("uint8", (len(raw),), "umbel", raw)})

    def unpack(self, arrays: ArrayRecord) -> Weights:
        context = self.federation.components.context
        reader = Reader(arrays["weights"].data, context.device)
        return Weights(reader.tensor(context.layout.size, context.layout.dtype), context.layout.unpack_buffers(reader))
