"""The server's end of a solver, such as Newton's method, which needs the same sites' sums in every round."""

from collections.abc import Sequence

from umbel.common.errors import Outage, RunError
from umbel.common.model.layout import Weights
from umbel.common.round import Member
from umbel.common.storage.state import State
from umbel.queries.solve import Solve
from umbel.server.sites.exchange import listed
from umbel.server.sites.federation import Federation
from umbel.server.sites.recorder import Event
from umbel.statistics.solver import Coverage, Solver
from umbel.strategies.learners.base import ServerLearner, TensorSum


class SolverSum(TensorSum):
    """The total of a round's answers to a solver, and the metrics of the step that the solver took from it."""

    def __init__(self) -> None:
        super().__init__()
        self.of_step: dict[str, float] = {}

    def metrics(self) -> dict[str, float]:
        return self.of_step


class SolverLearner(ServerLearner):
    """Runs a solver over the sites that were willing in the first round. A fit of others would be another study's."""

    def __init__(self, federation: Federation, solver: Solver) -> None:
        self._federation = federation
        self._solver = solver
        self._server = solver.at_server()
        self._coverage: Coverage | None = None  # it is fixed by the first round that succeeds
        self._first_coverage = Coverage([], {})

    @property
    def is_done(self) -> bool:
        return self._server.is_done

    def why_unfinished(self) -> str:
        return "" if self.is_done else f"{self._solver.title} is not done. Resume the run with more rounds"

    def candidates(self, number: int, members: Sequence[Member]) -> Sequence[Member]:
        if self._coverage is None:
            self._first_coverage = self._willing(members)
        sites = (self._coverage or self._first_coverage).sites
        self._require_all(sites, [member.name for member in members])
        return [member for member in members if member.name in sites]

    def _willing(self, members: Sequence[Member]) -> Coverage:
        """Return the sites that take part, and tell of those that decline. Stop if too few are left."""
        federation = self._federation
        alone = federation.config.strategy.only_site
        if alone in [member.name for member in members]:
            members = [member for member in members if member.name == alone]
        declined = {member.name: reason for member in members if (reason := member.introduction.why_declined)}
        for site, reason in declined.items():
            federation.recorder.notify_once(Event(1, "declined", site, reason))
        sites = [member.name for member in members if member.name not in declined]
        least = federation.asker.least_sites
        if len(sites) < least:
            reasons = " ".join(f"{site}: {reason}." for site, reason in declined.items())
            raise RunError(
                f"{len(sites)} site(s) take part, and the fit needs {least}. {reasons} Take fewer task.features, merge "
                "rare categories, or have the sites demand the secure sum.",
                code="too-few-sites",
            )
        return Coverage(sites, declined)

    def _require_all(self, sites: Sequence[str], present: Sequence[str]) -> None:
        if absent := sorted(set(sites) - set(present)):
            raise Outage(
                f"{self._solver.title} needs the same sites in every round, and this one lacks {listed(absent)}. "
                f"{self._federation.roster.last_problem}".strip(),
                code="site-missing-from-fit",
            )

    def query(self, number: int) -> Solve:
        question = self._server.question()
        return Solve(number, question, self._solver.parts(question))

    def new_sum(self, number: int) -> SolverSum:
        return SolverSum()

    def step(self, weights: Weights, total: SolverSum) -> Weights:
        coverage = self._coverage or self._first_coverage
        self._require_all(coverage.sites, total.total.sites)
        self._coverage = coverage
        total.of_step = self._server.advance(
            {name: each.numpy(force=True) for name, each in total.total.tensors.items()}
        )
        context = self._federation.components.context
        context.layout.write(context.model, weights)
        self._server.write_into(context.model)
        return context.layout.read(context.model)

    def model_notes(self) -> dict[str, str]:
        return self._server.notes(self._coverage) if self._coverage else {}

    def state(self) -> State:
        return {"solver": self._server.state(), "coverage": self._coverage and self._coverage._asdict()}

    def restore(self, state: State) -> None:
        self._server.restore(state["solver"])
        self._coverage = state["coverage"] and Coverage(**state["coverage"])
