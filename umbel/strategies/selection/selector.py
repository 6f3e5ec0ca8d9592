"""Running a selection rule, which may be a user's, and checking what it picks."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from umbel.common.config.hidden_state import AttributeGuard
from umbel.common.errors import RunError, UsageError
from umbel.common.plugin_values import named_tensors
from umbel.common.round import Gathered, Member
from umbel.common.seeding import numpy_generator, seeded_globals
from umbel.queries.loss import TrainingLoss
from umbel.server.sites.federation import Federation
from umbel.strategies.selection import SelectionRound, selection_of
from umbel.strategies.selection.rules import Uniform


class Selector:
    """Chooses each round's cohort with the run's rule, and holds that rule's `state`."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._rule = selection_of(federation.config)
        self._name = type(self._rule).__name__
        self._guard = AttributeGuard(self._rule, "Keep it as tensors in current.state.")
        self.state: dict[str, Tensor] = {}

    def choose(self, number: int, members: Sequence[Member]) -> list[Member]:
        """Return the sites of round `number`, in the order of their names."""
        federation = self._federation
        if (alone := federation.config.strategy.only_site) is not None:
            members = [member for member in members if member.name == alone]
            if not members:
                raise RunError(f"strategy.only_site: no site named {alone!r} is in the run.", code="unknown-site")
        current = _Round(federation, number, members, self._name if not self._rule.asks_sites else "")
        names = current.sample() if type(self._rule) is Uniform else self._own_choice(current)
        chosen = sorted(federation.budget.choose(number, names))
        return [member for name in chosen if (member := federation.roster.member(name))]

    def _own_choice(self, current: "_Round") -> list[str]:
        """Call the rule with a copy of its state, and keep that state only once its choice is known to be valid."""
        cpu = torch.device("cpu")
        current.state = named_tensors(self.state, "The state", cpu)
        with seeded_globals(self._federation.config.seed, current.round, "selection"):
            names = [str(name) for name in self._rule.choose(current)]
        self._guard.check()
        if strangers := set(names).difference(current.sites):
            problem = f"{self._name}.choose picked {min(strangers)!r}, which is not among current.sites."
            raise UsageError(problem, code="bad-selection")
        if len(set(names)) < len(names) or len(names) > current.count:
            problem = f"{self._name}.choose must pick at most {current.count} sites, each once, and it picked {names}."
            raise UsageError(problem, code="bad-selection")
        self.state = named_tensors(current.state, f"{self._name}'s current.state", cpu)
        return names


class _Round(SelectionRound):
    """One round's choice. `undeclared` is the rule's name if it hasn't said that it asks the sites."""

    def __init__(self, federation: Federation, number: int, members: Sequence[Member], undeclared: str) -> None:
        self._federation = federation
        self._members = members
        self._undeclared = undeclared
        self.round = number
        self.count = min(federation.config.clients.cohort, len(members))
        self.generator = numpy_generator(federation.config.seed, number, "selection")

    @cached_property
    def sites(self) -> Sequence[str]:
        return [member.name for member in self._members]

    def sample(self) -> list[str]:
        privacy = self._federation.components.context.privacy
        return [self._members[place].name for place in privacy.sample(len(self._members), self.count, self.round)]

    def sizes(self) -> dict[str, int]:
        self._require_declared()
        return {member.name: max(1, member.examples) for member in self._members}

    def losses(self, sites: Sequence[str]) -> dict[str, float]:
        self._require_declared()
        wanted = set(sites)
        answers = Gathered()
        members = [member for member in self._members if member.name in wanted]
        self._federation.ask(TrainingLoss(self.round, self._federation.current_model), members, into=answers)
        losses = {site: answer.metrics.get("loss", math.nan) for site, answer in answers.items()}
        return {site: loss for site, loss in losses.items() if not math.isnan(loss)}

    def _require_declared(self) -> None:
        if self._undeclared:
            problem = f"{self._undeclared} asks the sites for their sizes or losses, so it must set asks_sites = True."
            raise UsageError(problem, code="undeclared-asking")
