"""Synchronous rounds (McMahan et al. 2017)."""

from collections.abc import Iterable

from flwr.app import Message, MetricRecord
from flwr.serverapp import Grid

from umbel.common.errors import RunError, WireError
from umbel.common.model.layout import Weights
from umbel.strategies.base import BaseStrategy
from umbel.strategies.updates import open_update


class SyncStrategy(BaseStrategy):
    """Asks a sample of sites, waits for them, and takes one server step. Flower's own `start` can drive it too."""

    def begin_round(self, server_round: int, weights: Weights, grid: Grid) -> list[Message]:
        session = self.session
        session.budget.begin_round()
        self._publish(server_round, weights)
        members = session.gather(grid, server_round)
        if (alone := self._config.strategy.only_site) is not None:
            members = [member for member in members if member.name == alone]
            if not members:
                raise RunError(f"strategy.only_site: no site named {alone!r} is in the run.")
        self._update.begin_round(server_round, members)
        session.open_exchange()
        cohort = session.sample(members, self._config.clients.per_round or len(members), server_round)
        chosen = set(session.budget.choose(server_round, [member.name for member in cohort]))
        return session.ask_to_train([member for member in cohort if member.name in chosen], server_round)

    def end_round(self, server_round: int, replies: Iterable[Message]) -> tuple[Weights, MetricRecord]:
        session = self.session
        reference = session.downlink.reference
        aggregate = self._update.new_aggregate(server_round)
        used = []
        for call, reply in session.good_replies(server_round, replies):
            try:
                aggregate.add(open_update(call, reply, self._context, reference, reference.buffers))
            except WireError as error:
                session.set_aside(server_round, call.site, f"its update can't be used: {error}")
            else:
                used.append(call)
            del reply  # or a large one would be held while the next arrives
        asked = len(session.exchange.calls)
        if not self._context.privacy.noise_at_server:  # there even an empty sample gets its noise
            session.require_quorum(server_round, len(aggregate), asked, resample=session.refusals)
            if not aggregate:
                return self._conclude(self._weights, aggregate, asked)
        weights = self._update.step(self._weights, aggregate)
        if self._context.sites_keep_state:
            session.accept(used)
        return self._conclude(weights, aggregate, asked)
