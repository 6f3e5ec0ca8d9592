"""Newton's method for one fit: from the total of the sites' sums to the next coefficients."""

import math
from dataclasses import dataclass, field

import numpy as np

from umbel.statistics.regression.design import first_dependent
from umbel.statistics.regression.families import Poisson
from umbel.statistics.regression.model import LARGEST_COEFFICIENT, OVERFLOW, Asked, Regression, Sums
from umbel.statistics.solver import Array, FitError

# The decrement is the squared length of Newton's step, measured in standard errors.
_CONVERGED = 1e-12
_FLAT = 1e-6  # a decrement under this with steps that don't shrink means that the likelihood rises for ever
_FLAT_ROUNDS = 3
_LONGEST_STEP = 10.0  # of any coefficient, on standardised inputs
_MOST_NAMED = 6
_PENALTY = "or set task.penalty = 1 for a ridge fit, which has no standard errors"


def _empty() -> Array:
    return np.zeros(0)


@dataclass
class Progress:
    """All that the server remembers of one fit between rounds.

    Attributes:
        asked: What the sites are asked next. It is `NOTHING` once the fit is complete, or has been given up.
        estimated: The columns of the design that have a coefficient. It is empty before the first round.
        sizes: The `Sums.sizes` of the first round.
        totals: The sum of each column of the design.
        events: The number of events of each kind.
        coefficients: A row for each equation, with an entry for each estimated column.
        before: The coefficients before the last step, to which a step that made the fit worse is halved back.
        objective: The penalised deviance at `before`.
        deviance: The deviance at `before`.
        step: The largest change of a coefficient in the last step.
        flat_rounds: The rounds in a row in which a step was long and gained nothing.
        covariance: That of the coefficients, once they have converged.
        is_robust: Whether the covariance is the sandwich estimate, clustered by patient.
        given_up: Why there is no such fit, if there is none.
    """

    asked: int = Asked.DERIVATIVES
    estimated: list[int] = field(default_factory=list)
    sizes: Array = field(default_factory=_empty)
    totals: Array = field(default_factory=_empty)
    events: Array = field(default_factory=_empty)
    coefficients: Array = field(default_factory=_empty)
    before: Array = field(default_factory=_empty)
    objective: float = OVERFLOW
    deviance: float = OVERFLOW
    step: float = 0.0
    flat_rounds: int = 0
    covariance: Array = field(default_factory=_empty)
    is_robust: bool = False
    given_up: str = ""

    @property
    def has_converged(self) -> bool:
        return self.asked == Asked.NOTHING and not self.given_up

    @property
    def has_repeated_patients(self) -> bool:
        return bool(self.sizes[1] < self.sizes[0])


def residual_degrees(regression: Regression, progress: Progress) -> int:
    """Return the number of rows less the number of coefficients, with each site's intercept among those."""
    rows, _, sites, _ = progress.sizes.tolist()
    return rows - len(progress.estimated) - (sites - 1 if regression.site_intercepts else 0)


class Iteration:
    """Takes one fit from round to round. It raises `FitError`, with the column's name, if the data has no fit."""

    def __init__(self, regression: Regression) -> None:
        self._regression = regression
        self._design = regression.design
        self.progress = Progress()

    def full_coefficients(self) -> Array:
        """Return the coefficients of the full design, which is what the sites are sent."""
        if not self.progress.estimated:
            return np.zeros(self._regression.shape)
        return self.progress.coefficients @ self.coding().T

    def coding(self) -> Array:
        return self._design.coding(self.progress.estimated, self.progress.totals)

    def give_up(self, reason: str) -> None:
        self.progress = Progress(asked=Asked.NOTHING, given_up=reason)

    def advance(self, sums: Sums) -> None:
        progress = self.progress
        if not progress.estimated:
            self._begin(sums)
            family = self._regression.family
            if (intercept := family.first_intercept(sums.score[0], sums.matrix[0])) is not None:
                progress.coefficients[:, 0] = intercept
                return
        elif not np.array_equal(sums.sizes, progress.sizes):
            problem = "A site's rows have changed since the fit began, so its rounds don't add up. Start a new run."
            raise FitError(problem, code="rows-changed")
        if progress.asked == Asked.PATIENT_SCORES:
            progress.covariance = progress.covariance @ self._coded(sums.whole_matrix()) @ progress.covariance
            progress.asked = Asked.NOTHING
        else:
            self._step(sums)

    def _begin(self, sums: Sums) -> None:
        """Choose the columns that get a coefficient, from the sums at zero."""
        progress = self.progress
        design = self._design
        progress.sizes, progress.totals, progress.events = sums.sizes, sums.totals.copy(), sums.events[:, 0].copy()
        if not (rows := sums.sizes[0]):
            raise FitError("No row is left to fit.", code="no-data")
        if not progress.events.all():
            raise FitError(self._why_no_outcome(), code="no-events")
        references = design.references(sums.totals)
        varies = sums.squares - np.square(sums.totals) / rows > 1e-12 * sums.squares
        estimated = [column for column in np.flatnonzero(varies).tolist() if column not in references]
        if not self._regression.penalty:
            estimated = self._without_separated_levels(estimated, references, sums)
        progress.estimated = [0, *estimated] if self._regression.family.has_intercept else estimated
        if not progress.estimated:
            raise FitError("No input has more than one value. Check task.features.", code="no-features")
        if not self._regression.penalty:
            self._drop_collinear_missing_levels(sums)
        progress.coefficients = np.zeros((self._regression.family.equations, len(progress.estimated)))

    def _why_no_outcome(self) -> str:
        if len(self.progress.events) == 1:
            return "No training row has an event, so there is nothing to fit. Check the outcome's column and its codes."
        absent = self._regression.target.categories or ()
        label = absent[int(self.progress.events.argmin())]
        return f"No training row has the class {label!r}. Check task.classes, or lower task.test_share."

    def _without_separated_levels(self, estimated: list[int], references: list[int], sums: Sums) -> list[int]:
        """Stop at a level whose rows lack an outcome. If that level is a missing cell, fill those cells in instead."""
        design = self._design
        for column in sorted([*estimated, *references], reverse=True):
            if design.is_level(column) and not sums.events[:, column].all():
                if not design.marks_missing(column):
                    lacking = "event"
                    if classes := self._regression.target.categories:
                        lacking = f"row of the class {classes[int(sums.events[:, column].argmin())]!r}"
                    raise FitError(
                        f"The {sums.totals[column]:.0f} training row(s) with {design.name_of(column)} have no "
                        f"{lacking}, so that category's ratio would be zero or infinite (separation). Merge it with "
                        f"another category, list the column in task.ignore, {_PENALTY}.",
                        code="separation",
                    )
                estimated.remove(column)
        return estimated

    def _drop_collinear_missing_levels(self, sums: Sums) -> None:
        """Stop at a collinear input. If it marks missing cells, as when two columns lack the same, fill those in."""
        design = self._design
        estimated = self.progress.estimated
        whole = sums.whole_matrix()
        while dependent := first_dependent(self._coded(whole)[: len(estimated), : len(estimated)]):
            column, others = estimated[dependent[0]], [estimated[place] for place in dependent[1]]
            if not design.marks_missing(column):
                raise FitError(self._why_collinear(column, others), code="collinear")
            estimated.remove(column)

    def _why_collinear(self, column: int, others: list[int]) -> str:
        name = self._design.name_of(column)
        rows = int(self.progress.sizes[0])
        if rows <= len(self.progress.estimated):
            found = f"The fit has {len(self.progress.estimated)} coefficients for {rows} rows, so {name} is collinear"
        elif not others:
            found = f"{name} doesn't vary within any site, and this model compares patients only within a site"
        else:
            named = ", ".join(map(self._design.name_of, others[:_MOST_NAMED]))
            more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
            within = " within each site" if self._regression.compares_within_sites else ""
            found = f"{name} is collinear with {named}{more}{within}, so their effects can't be told apart"
        return f"{found}. List the column in task.ignore, {_PENALTY}."

    def _step(self, sums: Sums) -> None:
        regression = self._regression
        progress = self.progress
        current = progress.coefficients
        penalties = np.tile(regression.penalty * (np.array(progress.estimated) > 0), len(current))
        objective = float(sums.deviance) + float(penalties @ np.square(current.ravel()))
        if objective >= OVERFLOW or objective > progress.objective + 1e-9 * (1 + abs(progress.objective)):
            if not len(progress.before):
                raise FitError("The outcome or an input is too large to fit. Check its unit.", code="too-large")
            progress.coefficients = (current + progress.before) / 2
            return
        score = (sums.score.reshape(regression.shape) @ self.coding()).ravel() - penalties * current.ravel()
        information = self._coded(sums.whole_matrix()) + np.diag(penalties)
        try:
            np.linalg.cholesky(information)
        except np.linalg.LinAlgError:  # it was positive definite at zero, so the weights of some rows have vanished
            raise self._separation(current) from None
        step = np.linalg.solve(information, score)
        decrement = float(score @ step)
        step = self._shortened(step.reshape(current.shape))
        length = float(np.abs(step).max())
        is_flat = decrement < _FLAT and length > max(0.5 * progress.step, 1e-3)
        progress.flat_rounds = progress.flat_rounds + 1 if is_flat else 0
        progress.before, progress.coefficients, progress.step = current, current + step, length
        progress.objective, progress.deviance = objective, float(sums.deviance)
        is_huge = np.abs(self.full_coefficients()).max() > LARGEST_COEFFICIENT
        if not regression.is_least_squares and (progress.flat_rounds >= _FLAT_ROUNDS or is_huge):
            raise self._separation(step)
        if decrement < _CONVERGED and (regression.is_least_squares or not is_flat):
            progress.covariance = np.linalg.inv(information)
            progress.is_robust = not regression.penalty and (progress.has_repeated_patients or self._is_overdispersed())
            progress.asked = Asked.PATIENT_SCORES if progress.is_robust else Asked.NOTHING

    def _is_overdispersed(self) -> bool:
        """Return whether counts vary clearly more than Poisson's law allows, so that its errors would be too small."""
        degrees = residual_degrees(self._regression, self.progress)
        if degrees < 1 or not isinstance(self._regression.family, Poisson):
            return False
        # The deviance is about chi-squared, and is a little above its degrees of freedom where the counts are small.
        return self.progress.deviance > 1.2 * degrees + 4 * math.sqrt(2 * degrees)

    def _shortened(self, step: Array) -> Array:
        """Return the step, cut to a length at which the likelihood's curvature still says something."""
        if self._regression.is_least_squares:
            return step
        if (
            self._regression.site_intercepts
        ):  # the deviance doesn't depend on the common intercept, so nothing halves it
            step[:, 0] = step[:, 0].clip(-1, 1)
        return step / max(1.0, float(np.abs(step).max()) / _LONGEST_STEP)

    def _separation(self, direction: Array) -> FitError:
        """Return the error for coefficients that grow without end, in about this direction."""
        sizes = np.abs(direction).max(0) * (np.array(self.progress.estimated) > 0)
        leading = [place for place in np.argsort(-sizes)[:_MOST_NAMED] if sizes[place] >= 0.3 * sizes.max()]
        named = ", ".join(self._design.name_of(self.progress.estimated[place]) for place in leading)
        return FitError(
            f"The coefficient of {named} grows without end, because some rows' outcome follows from it with certainty "
            f"(separation). Check whether it gives the outcome away. List the column in task.ignore, {_PENALTY}.",
            code="separation",
        )

    def _coded(self, matrix: Array) -> Array:
        """Return a matrix over the full design's columns, such as the information, as one over the estimated ones."""
        coding = np.kron(np.eye(self._regression.family.equations), self.coding())
        return coding.T @ matrix @ coding
