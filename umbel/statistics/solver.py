"""The interface of a solver: a method that fits a table's model from exact sums, in place of gradient descent.

Newton's method and boosted trees are solvers. In each round the server sends a question, every site answers with sums
over all its training rows, and the server gets their total. umbel/queries/solve.py carries the messages.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from umbel.common.errors import RunError, UsageError
from umbel.common.failures import Failure
from umbel.common.storage.state import State

if TYPE_CHECKING:
    from umbel.client.settings import Policy

Array = NDArray[Any]
Arrays = dict[str, Array]


class FitError(UsageError, RunError):
    """Raised when the data has no fit, as when a column separates the outcome. It ends a run, for a usage mistake."""


class SiteRows(NamedTuple):
    """One site's training rows.

    Attributes:
        inputs: The model's inputs, with a row for each example.
        targets: The outcome of each row.
        patients: A number for each row's patient.
    """

    inputs: Array
    targets: Array
    patients: Array

    def take(self, chosen: Array) -> "SiteRows":
        return SiteRows(self.inputs[chosen], self.targets[chosen], self.patients[chosen])


class Guards(NamedTuple):
    """What a real site demands of the sums that it sends. A simulated site has no guards.

    Attributes:
        policy: The site's own policy.
        least_in_sums: The fewest patients behind any one sum. It is 1 if the policy pins the peers of a secure sum,
            since the server then sees only a total over several sites.
        held_out: The number of patients that the site keeps out of the fit, for testing or validation.
        has_changed: Whether the study's rows differ by a few patients from those in the site's plain statistics.
    """

    policy: "Policy"
    least_in_sums: int
    held_out: int
    has_changed: bool


def are_few(patients: Array, least: int) -> bool:
    """Return whether some rows, given by their patients, belong to at least one patient but to fewer than `least`."""
    return 0 < len(np.unique(patients)) < least


def few_stand_out(values: Array, patients: Array, least: int) -> bool:
    """Return whether a sum of `values` would single out a few patients.

    It would if all the others share one value, or if there are only two values and either belongs to a few.
    """
    distinct, counts = np.unique(values, return_counts=True)
    usual = distinct if len(distinct) == 2 else distinct[[counts.argmax()]]
    return any(are_few(patients[values != each], least) for each in usual)


class Coverage(NamedTuple):
    """Which sites' rows a fit covers.

    Attributes:
        sites: The sites whose rows are in the fit.
        declined: For each site that has declined, the reason.
    """

    sites: Sequence[str]
    declined: Mapping[str, str]


class SolverSite(ABC):
    """A solver's work on one site's rows. It lives as long as the site has the run's data in memory."""

    @abstractmethod
    def objection(self) -> Failure | None:
        """Return why the site declines to take part, if its sums would describe too few patients."""

    @abstractmethod
    def answer(self, question: Arrays) -> Arrays:
        """Return the site's sums. The question is untrusted: raise `WireError` if it is malformed or out of bounds."""


class SolverServer(ABC):
    """A solver's work at the server."""

    @property
    @abstractmethod
    def is_done(self) -> bool:
        """Whether the fit is complete, so that the run needs no further round."""

    @abstractmethod
    def question(self) -> Arrays:
        """Return what every site is sent in the next round."""

    @abstractmethod
    def advance(self, total: Arrays) -> dict[str, float]:
        """Take one step from the total of the sites' answers, and return the round's metrics, such as `train_loss`."""

    @abstractmethod
    def write_into(self, model: nn.Module) -> None:
        """Set the model's parameters to the fit as it stands."""

    def notes(self, coverage: Coverage) -> dict[str, str]:
        """Return texts that belong to the model as it stands, such as its standard errors, for the model's file."""
        return {}

    @abstractmethod
    def state(self) -> State:
        """Return what a checkpoint must hold for the next round to be the same after a resume."""

    @abstractmethod
    def restore(self, state: State) -> None: ...


class Solver(ABC):
    """A way to fit a model from sums. Both ends build it from the run's settings.

    Attributes:
        title: The method's name in a message.
        sends: What the sums tell the coordinator, for the operator who approves a study.
        if_too_large: What a user can do about a model that is past the solver's limits.
        has_gradients: Whether gradient descent can go on from the fitted model, as `umbel adapt` does.
        depends_on_sites: Whether the fit depends on which site has which row, as one that is stratified by site does.
    """

    title: ClassVar[str]
    sends: ClassVar[str]
    if_too_large: ClassVar[str] = "Take fewer task.features, or set task.solver=sgd."
    has_gradients: ClassVar[bool] = True
    depends_on_sites = False

    @property
    @abstractmethod
    def most_rounds(self) -> int:
        """The most rounds that a fit can take. A real site answers no more different questions than this in a run."""

    def why_refused(self, policy: "Policy", *, masked: bool) -> str:
        """Return why a real site's policy rules this fit out, or "". The server sees the text, so it reads no data."""
        return ""

    def why_too_large(self) -> str:
        """Return why the model is past the solver's limits, or "". The sites' statistics must be known by then."""
        return ""

    @abstractmethod
    def parts(self, question: Arrays) -> Arrays:
        """Declare the answer to a question, by an array of the right shape, of float64 or int64, under each name."""

    @abstractmethod
    def at_site(self, rows: SiteRows, guards: Guards | None) -> SolverSite: ...

    @abstractmethod
    def at_server(self) -> SolverServer: ...
