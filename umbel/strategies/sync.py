"""Synchronous rounds (McMahan et al. 2017)."""

from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from umbel.common.errors import WireError
from umbel.common.protocol.wire import Action
from umbel.privacy.budget import EVERYONE
from umbel.privacy.mechanism import PrivateSum
from umbel.privacy.randomness import SecureGenerator, privacy_key
from umbel.strategies.base import BaseStrategy
from umbel.strategies.exchange import Member
from umbel.strategies.updates import open_update


class SyncStrategy(BaseStrategy):
    """Asks a sample of sites, waits for them, and takes one server step. Flower's own `start` can drive it too."""

    def _prepare(self) -> None:
        self._central_budget = self.budget if self._plan.privacy.unit == "client" else None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if self._central_budget:
            self._central_budget.require({EVERYONE: "next"})
        self._publish(server_round, arrays)
        cohort = self._cohort(server_round, self.gather(grid, server_round))
        instructions = {member: self._instruction(Action.TRAIN, server_round, member) for member in cohort}
        if self.budget and not self._central_budget:
            self.budget.charge({member.name: instruction.token.hex() for member, instruction in instructions.items()})
        self._open_exchange()
        return [self._ask(member, instruction) for member, instruction in instructions.items()]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        model_context = self._context
        reference = self._downlink.reference
        context = model_context.context(reference)
        tally = self._tally(self._private_sum(server_round))
        accepted = []
        for call, reply in self._good(server_round, replies):
            try:
                update, changes = open_update(reply, model_context, context, reference.buffers)
            except WireError as error:
                self._set_aside(server_round, call.site, f"its update can't be used: {error}")
                continue
            tally.add(call.site, reply, update, changes)
            accepted.append(call)
        asked = len(self._exchange.calls)
        if not self._central_budget:
            self._require_quorum(server_round, tally, asked, resample=self._refusals)
            if not tally:
                return self._conclude(self._weights, tally, asked)
        aggregate = tally.vectors.result()
        if self._central_budget:
            self._central_budget.charge_aggregate(server_round, aggregate)
        if model_context.sites_keep_state:
            self._accept(accepted)
        return self._conclude(self._step(aggregate, tally), tally, asked)

    def _cohort(self, number: int, members: list[Member]) -> list[Member]:
        if not self._central_budget:
            return self._sample(members, self._config.clients.per_round or len(members), number)
        generator = SecureGenerator(privacy_key(self._plan, number), "sample")
        rate = self._central_budget.mechanism.sample_rate
        return [members[index] for index in generator.poisson_sample(len(members), rate)]

    def _private_sum(self, number: int) -> PrivateSum | None:
        if not self._central_budget:
            return None
        noise = SecureGenerator(privacy_key(self._plan, number), "noise")
        return PrivateSum(self._central_budget.mechanism, noise, self._weights.vector)
