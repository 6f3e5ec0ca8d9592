"""Quantised asynchronous federated learning (QuAFL, Zakerinia et al. 2024): the server's side."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from flwr.app import Message, MetricRecord
from flwr.serverapp import Grid

from umbel.common.codecs.lattice import EXACT, OutOfRange, extents, for_attempt
from umbel.common.errors import WireError
from umbel.common.model.buffers import buffer_changes
from umbel.common.model.layout import Weights
from umbel.common.storage.state import State
from umbel.common.wire.contact import Contact
from umbel.common.wire.frames import Action, Reply, Status
from umbel.server.sites.exchange import Call, Member
from umbel.strategies.aggregate import ClearAggregate
from umbel.strategies.base import BaseStrategy
from umbel.strategies.session import ServerSession
from umbel.strategies.updates import Update, open_update

_RECENT = 32  # contacts whose distances set the lattice's step


class QuaflStrategy(BaseStrategy):
    """Contacts a sample of sites, which answer at once with the model that they have, and averages with them.

    A site that doesn't answer counts as the server's own model, and it undoes its own averaging once it learns of
    that. So a step keeps the mean of all the models whoever fails.
    """

    def __init__(self, session: ServerSession, first: Weights) -> None:
        super().__init__(session, first)
        self._next_contact = 0.0
        self._attempts: dict[str, int] = {}  # of this round's sites
        self._paces: dict[str, tuple[int, int]] = {}  # for each site, its steps and the contacts that they led up to
        self._distances = torch.empty(0, len(self._context.layout.sizes), dtype=torch.float64)

    def begin_round(self, server_round: int, weights: Weights, grid: Grid) -> list[Message]:
        self._publish(server_round, weights)
        while self.session.clock.now() < self._next_contact:
            self.session.clock.wait(self._next_contact)
        members = self.session.gather(grid, server_round)
        self._next_contact = self.session.clock.now() + self._config.strategy.interval
        cohort = self.session.sample(members, self._config.clients.per_round or len(members), server_round)
        self._attempts = {member.name: 0 if self.session.accepted.round(member.name) else EXACT for member in cohort}
        self.session.open_exchange()
        return [self._contact(server_round, member) for member in cohort]

    def end_round(self, server_round: int, replies: Iterable[Message]) -> tuple[Weights, MetricRecord]:
        aggregate = self._update.new_aggregate(server_round)
        accepted = []
        distances = []
        misses = 0
        for call, reply in self.session.good_replies(server_round, replies, also=Status.MISSED):
            try:
                update = self._open(call, reply)
            except WireError as error:
                if isinstance(error, OutOfRange) and self._attempts[call.site] < EXACT:
                    misses += 1
                    self._attempts[call.site] += 1
                    self._contact(server_round, call.member)
                else:
                    self.session.set_aside(server_round, call.site, f"its model can't be used: {error}")
                continue
            last = self.session.accepted.round(call.site) or server_round - 1
            aggregate.add(replace(update, staleness=server_round - 1 - last))
            accepted.append(call)
            if reply.payload:
                distances.append((aggregate.used[-1], extents(update.delta, self._context.layout)))
        self.session.require_quorum(server_round, len(aggregate), len(self._attempts), resample=self.session.refusals)
        self.session.accept(accepted)
        for used, distance in distances:
            steps, contacts = self._paces.get(used.site, (0, 0))
            self._paces[used.site] = steps + (used.local_steps or 0), contacts + 1
            self._distances = torch.cat([self._distances, distance[None]])[-_RECENT:]
        weights, metrics = self._conclude(self._average(aggregate), aggregate, len(self._attempts))
        if self._context.uplink.codec.keyed or self._context.downlink.codec.keyed:
            metrics["lattice_misses"] = misses
        return weights, metrics

    def state(self) -> State:
        own = {"next_contact": self._next_contact, "distances": self._distances, "paces": self._paces}
        return {**super().state(), **own}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._next_contact = state["next_contact"]
        self._distances = state["distances"]
        self._paces = state["paces"]

    def _contact(self, number: int, member: Member) -> Message:
        channel = self._context.downlink
        weights = self._weights
        attempt = self._attempts[member.name]
        context = channel.context(weights, number, member.name, attempt, "downlink", number=number, site=member.name)
        if len(self._distances):
            context = replace(context, distances=self._distances.amax(dim=0))
        code = for_attempt(channel.codec, attempt).encode(weights.vector, context)
        contact = Contact(
            attempt=attempt,
            share=1 / (len(self._attempts) + 1) if self._config.strategy.site_averaging else 1.0,
            damping=self._damping(member.name),
            model=self._context.layout.pack_buffers(weights.buffers) + code,
        )
        return self.session.exchange.ask(
            member, self.session.instruction(Action.TRAIN, number, member), contact.encode()
        )

    def _damping(self, site: str) -> float:
        """Return the slowest site's mean number of steps over this one's."""
        if not self._config.strategy.damping or site not in self._paces:
            return 1.0
        means = {name: max(1.0, steps / contacts) for name, (steps, contacts) in self._paces.items()}
        return min(means.values()) / means[site]

    def _open(self, call: Call, reply: Reply) -> Update:
        """Return the site's model and buffers, less the server's."""
        channel = self._context.uplink
        weights = self._weights
        if reply.status is Status.MISSED:
            raise OutOfRange("the site couldn't decode the server's model")
        if not reply.payload:  # it had no model, and has taken the server's
            return Update(
                member=call.member,
                examples=reply.examples,
                metrics=reply.metrics,
                delta=torch.zeros_like(weights.vector),
                buffer_changes=buffer_changes(weights.buffers, weights.buffers) if weights.buffers else None,
            )
        message = replace(channel.context(weights, number=call.instruction.round, site=call.site), own=weights.vector)
        codec = for_attempt(channel.codec, self._attempts[call.site])
        update = open_update(call, reply, self._context, weights, weights.buffers, decoder=(codec, message))
        return replace(update, delta=update.delta - weights.vector)

    def _average(self, aggregate: ClearAggregate) -> Weights:
        if not aggregate:
            return self._weights
        share = len(aggregate) / (len(self._attempts) + 1) if self._config.strategy.server_averaging else 1.0
        return self._update.step(self._weights, aggregate, share=share)
