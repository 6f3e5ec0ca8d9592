"""The server's part in a simulated attack whose faulty sites see the round's honest updates before they send theirs."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from umbel.algorithms import ServerRound
from umbel.attacks import Attack, AttackRound
from umbel.common.errors import RunError
from umbel.common.model.nested import to_device
from umbel.common.seeding import seeded_globals, torch_generator
from umbel.common.wire.binary import all_finite
from umbel.strategies.aggregators.cohort import Cohort
from umbel.strategies.learners.update_sums import Tap, Update


class Collusion(Tap):
    """Simulates colluding attackers, by replacing their updates with one crafted from the round's honest updates."""

    name = "attack"

    def __init__(self, attack: Attack, faulty: Collection[str], seed: int) -> None:
        super().__init__()
        self._attack = attack
        self._faulty = faulty
        self._seed = seed

    def begin_round(self, server: ServerRound) -> None:
        self._server = server
        self._honest = Cohort()
        self._held: list[Update] = []

    def intercept(self, update: Update) -> Iterable[Update]:
        if update.site in self._faulty:
            self._held.append(update)
            return
        kept = update.delta.clone()  # an aggregator may change the update that it is given
        yield update  # the next line runs only if the algorithm doesn't set the update aside
        self._honest.add(kept)

    def flush(self) -> Iterable[Update]:
        honest, held, server = self._honest, self._held, self._server
        self.begin_round(server)
        crafted = torch.zeros_like(server.weights)  # with no honest update there is nothing to go by
        if held and len(honest):
            self.state = to_device(self.state, server.weights.device)
            generator = torch_generator(self._seed, server.round, "collude")
            current = AttackRound(
                server.round, "", server.weights.clone(), server.named, generator, self.state, None, len(held)
            )
            with seeded_globals(self._seed, server.round, "collude", device=server.weights.device):
                crafted = self._attack.checked("collude", self._attack.collude(honest, current), current)
            if not all_finite(crafted):
                problem = f"{type(self._attack).__name__}.collude gave numbers that are not finite."
                raise RunError(problem, code="not-finite")
        return (replace(update, delta=crafted.clone()) for update in held)
