"""Quantised asynchronous federated learning (QuAFL, Zakerinia et al. 2024): the server's side."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from torch import Tensor

from umbel.common.codecs.lattice import EXACT, OutOfRange, extents, for_attempt
from umbel.common.errors import WireError
from umbel.common.model.buffers import buffer_changes, move_buffers
from umbel.common.model.layout import Weights
from umbel.common.protocol.contact import Contact
from umbel.common.protocol.wire import Action, Reply, Status
from umbel.common.storage.state import State
from umbel.strategies.aggregate import RoundAggregate
from umbel.strategies.base import BaseStrategy
from umbel.strategies.exchange import Member
from umbel.strategies.updates import open_update

_RECENT = 32  # contacts whose distances set the lattice's step


class QuaflStrategy(BaseStrategy):
    """Contacts a sample of sites, which answer at once with the model that they have, and averages with them.

    A site that doesn't answer counts as the server's own model, and it undoes its own averaging once it learns of
    that. So a step keeps the mean of all the models whoever fails.
    """

    def _prepare(self) -> None:
        self._next_contact = 0.0
        self._attempts: dict[str, int] = {}  # of this round's sites
        self._paces: dict[str, tuple[int, int]] = {}  # for each site, its steps and the contacts that they led up to
        self._distances = torch.empty(0, len(self._context.layout.sizes), dtype=torch.float64)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._publish(server_round, arrays)
        while self._clock.now() < self._next_contact:
            self._clock.wait(self._next_contact)
        members = self.gather(grid, server_round)
        self._next_contact = self._clock.now() + self._config.strategy.interval
        cohort = self._sample(members, self._config.clients.per_round or len(members), server_round)
        self._attempts = {member.name: 0 if self.accepted.round(member.name) else EXACT for member in cohort}
        self._open_exchange()
        return [self._contact(server_round, member) for member in cohort]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        tally = self._tally()
        accepted = []
        distances = []
        misses = 0
        for call, reply in self._good(server_round, replies, also=Status.MISSED):
            try:
                offset, changes = self._open(call.site, reply)
            except WireError as error:
                if isinstance(error, OutOfRange) and self._attempts[call.site] < EXACT:
                    misses += 1
                    self._attempts[call.site] += 1
                    self._contact(server_round, call.member)
                else:
                    self._set_aside(server_round, call.site, f"its model can't be used: {error}")
                continue
            last = self.accepted.round(call.site) or server_round - 1
            tally.add(call.site, reply, offset, changes, staleness=server_round - 1 - last)
            accepted.append(call)
            if reply.payload:
                distances.append((tally.used[-1], extents(offset, self._context.layout)))
        self._require_quorum(server_round, tally, len(self._attempts), resample=self._refusals)
        self._accept(accepted)
        for used, distance in distances:
            steps, contacts = self._paces.get(used.site, (0, 0))
            self._paces[used.site] = steps + (used.local_steps or 0), contacts + 1
            self._distances = torch.cat([self._distances, distance[None]])[-_RECENT:]
        arrays, metrics = self._conclude(self._average(tally), tally, len(self._attempts))
        if self._context.uplink.keyed or self._context.downlink.keyed:
            metrics["lattice_misses"] = misses
        return arrays, metrics

    def state(self) -> State:
        own = {"next_contact": self._next_contact, "distances": self._distances, "paces": self._paces}
        return {**super().state(), **own}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._next_contact = state["next_contact"]
        self._distances = state["distances"]
        self._paces = state["paces"]

    def _contact(self, number: int, member: Member) -> Message:
        model_context = self._context
        weights = self._weights
        attempt = self._attempts[member.name]
        context = model_context.context(weights, number, member.name, attempt, "downlink")
        if len(self._distances):
            context = replace(context, distances=self._distances.amax(dim=0))
        code = for_attempt(model_context.downlink, attempt).encode(weights.vector, context)
        contact = Contact(
            attempt=attempt,
            share=1 / (len(self._attempts) + 1) if self._config.strategy.site_averaging else 1.0,
            damping=self._damping(member.name),
            model=model_context.layout.pack_buffers(weights.buffers) + code,
        )
        return self._exchange.ask(member, self._instruction(Action.TRAIN, number, member), contact.encode())

    def _damping(self, site: str) -> float:
        """The slowest site's mean number of steps over this one's."""
        if not self._config.strategy.damping or site not in self._paces:
            return 1.0
        means = {name: max(1.0, steps / contacts) for name, (steps, contacts) in self._paces.items()}
        return min(means.values()) / means[site]

    def _open(self, site: str, reply: Reply) -> tuple[Tensor, Tensor | None]:
        """The site's model and buffers, less the server's."""
        model_context = self._context
        weights = self._weights
        if reply.status is Status.MISSED:
            raise OutOfRange("the site couldn't decode the server's model")
        if not reply.payload:  # it had no model, and has taken the server's
            unchanged = buffer_changes(weights.buffers, weights.buffers) if weights.buffers else None
            return torch.zeros_like(weights.vector), unchanged
        context = replace(model_context.context(weights), own=weights.vector)
        codec = for_attempt(model_context.uplink, self._attempts[site])
        model, changes = open_update(reply, model_context, context, weights.buffers, codec=codec)
        return model - weights.vector, changes

    def _average(self, tally: RoundAggregate) -> Weights:
        weights = self._weights
        if not tally:
            return weights
        share = len(tally) / (len(self._attempts) + 1) if self._config.strategy.server_averaging else 1.0
        return Weights(
            self._optimizer.step(weights.vector, share * tally.vectors.result()),
            move_buffers(weights.buffers, share * tally.buffers.result()) if weights.buffers else weights.buffers,
        )
