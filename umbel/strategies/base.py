"""What Umbel's Flower strategies share: evaluation, the packing of weights, and their saved state."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from umbel.common.model.layout import Weights
from umbel.common.storage.state import State
from umbel.common.wire.binary import Reader, to_bytes
from umbel.common.wire.frames import Action
from umbel.server.sites.exchange import Member
from umbel.strategies.aggregate import RoundAggregate
from umbel.strategies.scores import SiteScores
from umbel.strategies.server_update import ServerUpdate
from umbel.strategies.session import ServerSession

logger = logging.getLogger(__name__)


class BaseStrategy(Strategy):
    """Decides when sites are asked and when a round is over. A subclass writes `begin_round` and `end_round`.

    Umbel's ServerApp calls those, gathers the replies with `collect`, which streams them, and saves `state` after each
    round. A round is one step of the server. Flower's methods are the same, with the weights copied into its records.
    """

    def __init__(self, session: ServerSession, first: Weights) -> None:
        self.session = session
        self._config = session.config
        self._context = session.context
        self._weights = first
        self._update = ServerUpdate(session)

    @abstractmethod
    def begin_round(self, server_round: int, weights: Weights, grid: Grid) -> list[Message]:
        """Return the round's first instructions to train."""

    @abstractmethod
    def end_round(self, server_round: int, replies: Iterable[Message]) -> tuple[Weights, MetricRecord]:
        """Return the next weights, and the round's metrics."""

    def begin_evaluation(self, server_round: int, weights: Weights, grid: Grid) -> list[Message]:
        session = self.session
        members: list[Member] = []
        if self._config.evaluate.sites:
            session.downlink.publish(server_round, weights)
            members, _ = session.audience(session.gather(grid, server_round))
        session.open_exchange()
        return [session.ask(member, session.instruction(Action.EVALUATE, server_round, member)) for member in members]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return self.begin_round(server_round, self.unpack(arrays), grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        weights, metrics = self.end_round(server_round, replies)
        return self.pack(weights), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return self.begin_evaluation(server_round, self.unpack(arrays), grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        scores = SiteScores({call.site: reply for call, reply in self.session.good_replies(server_round, replies)})
        for site, name, cause in scores.undefined():
            self.session.note_unscored(server_round, site, f"{name} is undefined there, and not in the mean: {cause}")
        return MetricRecord({f"site_{name}": value for name, value in scores.combined().items()})

    def summary(self) -> None:
        logger.info("Strategy: %s", self._config.strategy.table())

    def collect(self, grid: Grid) -> Iterator[Message]:
        """Send the messages that were last configured, and stream their replies."""
        return self.session.exchange.collect(grid)

    def pack(self, weights: Weights) -> ArrayRecord:
        raw = to_bytes(weights.vector) + self._context.layout.pack_buffers(weights.buffers)
        return ArrayRecord({"weights": Array("uint8", (len(raw),), "umbel", raw)})

    def unpack(self, arrays: ArrayRecord) -> Weights:
        layout = self._context.layout
        reader = Reader(arrays["weights"].data, self._context.device)
        return Weights(reader.tensor(layout.size, layout.dtype), layout.unpack_buffers(reader))

    def state(self) -> State:
        session = self.session
        return {**self._update.state(), "downlink": session.downlink.state(), "releases": session.budget.releases}

    def restore(self, state: State) -> None:
        self._update.restore(state)
        self.session.downlink.restore(state["downlink"])
        self.session.budget.verify(state["releases"])

    def _publish(self, number: int, weights: Weights) -> None:
        self._weights = weights
        self.session.downlink.publish(number - 1, self._weights)

    def _conclude(self, weights: Weights, aggregate: RoundAggregate, ended: int) -> tuple[Weights, MetricRecord]:
        self.session.recorder.participation = aggregate.used
        if "sample" in self._context.privacy.published:
            self.session.trainers.update(each.site for each in aggregate.used)
        return weights, aggregate.metrics(ended=ended)
