"""Running a selection rule, which may be a user's, and checking what it picks."""

import math
from collections.abc import Iterable, Sequence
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
from umbel.strategies.selection import Selection, SelectionRound, selection_of
from umbel.strategies.selection.rules import Uniform


class Selector:
    """Chooses each round's sites with the rule of `clients.selection`. `state` is the rule's, for the checkpoint."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._rule = selection_of(federation.config)
        self._name = type(self._rule).__name__
        self._guard = AttributeGuard(self._rule, "Keep it as tensors in current.state.")
        self.state: dict[str, Tensor] = {}
        self._round = 0
        self._state_before_round = self.state

    def choose(self, number: int, members: Sequence[Member]) -> list[Member]:
        """Return the sites of round `number`, in the order of their names."""
        federation = self._federation
        if (alone := federation.config.strategy.only_site) is not None:
            members = [member for member in members if member.name == alone]
            if not members:
                raise RunError(f"strategy.only_site: no site named {alone!r} is in the run.", code="unknown-site")
        current = _Round(federation, number, members, self._rule)
        names = current.sample() if type(self._rule) is Uniform else self._own_choice(current)
        chosen = sorted(federation.budget.choose(number, names))
        return [member for name in chosen if (member := federation.roster.member(name))]

    def _own_choice(self, current: "_Round") -> list[str]:
        """Return the sites that the selection rule picks for a round, once checked, and keep the rule's state."""
        # A round that begins again, after a site's refusal, starts from the same state.
        if current.round != self._round:
            self._round = current.round
            self._state_before_round = self.state
        cpu = torch.device("cpu")
        current.state = named_tensors(self._state_before_round, "The state", cpu)
        with seeded_globals(self._federation.config.seed, current.round, "selection"):
            names = current.checked_names(self._rule.choose(current), f"What {self._name}.choose returns")
        self._guard.check()
        if len(set(names)) < len(names) or not 0 < len(names) <= current.count:
            problem = f"{self._name}.choose must pick 1 to {current.count} sites, each once, and it picked {names}."
            raise UsageError(problem, code="bad-selection")
        self.state = named_tensors(current.state, f"{self._name}'s current.state", cpu)
        return names


class _Round(SelectionRound):
    """What a site-selection rule is shown of one round: the available sites, and ways to get their sizes and losses."""

    def __init__(self, federation: Federation, number: int, members: Sequence[Member], rule: Selection) -> None:
        self._federation = federation
        self._members = members
        self._rule = rule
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
        wanted = set(self.checked_names(sites, "The argument of current.losses"))
        answers = Gathered()
        members = [member for member in self._members if member.name in wanted]
        self._federation.ask(TrainingLoss(self.round, self._federation.current_model), members, into=answers)
        losses = {site: answer.metrics.get("loss", math.nan) for site, answer in answers.items()}
        return {site: loss for site, loss in losses.items() if not math.isnan(loss)}

    def checked_names(self, sites: object, source: str) -> list[str]:
        """Return `sites` as a list, or raise unless they are names of connected sites. `source` begins the error."""
        if isinstance(sites, str) or not isinstance(sites, Iterable):
            raise UsageError(f"{source} must be a list of sites' names.", code="bad-selection")
        names = [str(name) for name in sites]
        if strangers := set(names).difference(self.sites):
            raise UsageError(f"{source} has {min(strangers)!r}, which is not in current.sites.", code="bad-selection")
        return names

    def _require_declared(self) -> None:
        if not self._rule.asks_sites:
            name = type(self._rule).__name__
            problem = f"{name} asks the sites for their sizes or losses, so it must set asks_sites = True."
            raise UsageError(problem, code="undeclared-asking")
