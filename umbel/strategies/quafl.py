"""The server's side of quantised asynchronous federated learning (QuAFL, Zakerinia et al. 2024)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from umbel.common.codecs.lattice import extents
from umbel.common.model.layout import Weights
from umbel.common.round import Contribution
from umbel.common.storage.state import State
from umbel.queries.quafl import ExchangeModels
from umbel.server.sites.federation import Federation
from umbel.server.sites.recorder import Participation
from umbel.strategies.base import BaseStrategy, Metrics
from umbel.strategies.learners.training import Training
from umbel.strategies.learners.update_sums import ClearUpdateSum

_RECENT = 32  # the lattice codec's step follows the distances between models in this many latest exchanges


@dataclass
class _ModelSum:
    """Accumulates a QuAFL round's differences between each site's model and the server's, and records their sizes."""

    federation: Federation
    number: int
    total: ClearUpdateSum
    distances: list[tuple[Participation, Tensor]] = field(default_factory=list)

    def add(self, contribution: Contribution) -> None:
        last = self.federation.roster.accepted.round(contribution.sites[0]) or self.number - 1
        distance = extents(contribution.parts["update"], self.federation.components.context.layout)
        self.total.add(contribution, staleness=self.number - 1 - last)
        if contribution.parts["had_model"]:
            self.distances.append((self.total.used[-1], distance))


class QuaflStrategy(BaseStrategy):
    """Asks a sample of sites for their current models, however far they have trained, and averages with them.

    Each site also averages its own model with the server's. If a site's answer doesn't arrive, the server counts its
    own model in that site's place, and the site later undoes its averaging. So a round preserves the mean of all the
    models, whichever sites fail.
    """

    learner: Training

    def __init__(self, federation: Federation, learner: Training) -> None:
        super().__init__(federation, learner)
        self._next_contact = 0.0
        self._paces: dict[str, tuple[int, int]] = {}  # each site's total steps, and its number of exchanges
        self._distances = torch.empty(0, len(federation.components.context.layout.sizes), dtype=torch.float64)

    def play_round(self, number: int, weights: Weights) -> tuple[Weights, Metrics]:
        federation = self.federation
        components = federation.components
        clock = federation.transport.clock
        federation.downlink.publish(number - 1, weights)
        while clock.now() < self._next_contact:
            clock.wait(self._next_contact)
        members = federation.gather(number)
        self._next_contact = clock.now() + self._config.strategy.interval
        places = components.context.privacy.sample(len(members), self._config.clients.per_round or len(members), number)
        cohort = [members[place] for place in places]
        widest = self._distances.amax(dim=0) if len(self._distances) else None
        query = ExchangeModels(federation, number, weights, [member.name for member in cohort], widest, self._damping)
        models = _ModelSum(federation, number, total := self.learner.new_sum(number))
        outcome = federation.ask(query, cohort, into=models)
        federation.require_quorum(number, outcome)
        federation.accept(outcome.used)
        for used, distance in models.distances:
            steps, exchanges = self._paces.get(used.site, (0, 0))
            self._paces[used.site] = steps + (used.local_steps or 0), exchanges + 1
            self._distances = torch.cat([self._distances, distance[None]])[-_RECENT:]
        if total.has_result:
            share = len(total.used) / (len(cohort) + 1) if self._config.strategy.server_averaging else 1.0
            weights = self.learner.step(weights, total, share=share)
        metrics = self._record(total, outcome)
        if components.uplink.codec.keyed or components.downlink.codec.keyed:
            metrics["lattice_misses"] = query.misses
        return weights, metrics

    def state(self) -> State:
        own = {"next_contact": self._next_contact, "distances": self._distances, "paces": self._paces}
        return {**super().state(), **own}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._next_contact = state["next_contact"]
        self._distances = state["distances"]
        self._paces = state["paces"]

    def _damping(self, site: str) -> float:
        """Return the factor, at most 1, by which QuAFL scales a site's progress so that fast sites don't dominate.

        It is the slowest site's mean number of local steps per contact, divided by this site's.
        """
        if not self._config.strategy.damping or site not in self._paces:
            return 1.0
        means = {name: max(1.0, steps / exchanges) for name, (steps, exchanges) in self._paces.items()}
        return min(means.values()) / means[site]
