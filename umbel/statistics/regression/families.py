"""The likelihoods of the regressions, and their derivatives on one site's rows.

A design matrix has a row for each example, and its first column is all ones. A model with several equations, which is
multinomial logistic regression, has a row of coefficients for each. Its derivatives list one equation after the other.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from umbel.statistics.solver import Array

_MOST_INTERCEPT_STEPS = 60


class Derivatives(NamedTuple):
    """A log-likelihood and its derivatives at some coefficients.

    Attributes:
        deviance: Minus twice the log-likelihood, up to a constant. For linear regression, the sum of squared residuals.
        score: The gradient of the log-likelihood.
        information: Minus its Hessian.
        row_scores: Each row's part of the score, if that was asked for.
    """

    deviance: float
    score: Array
    information: Array
    row_scores: Array | None = None


class Family(ABC):
    """A kind of regression.

    Attributes:
        name: Its name in a result.
        ratio: What an exponentiated coefficient is called, or "" if it has no meaning.
        has_intercept: Whether the model has an intercept.
        equations: The number of linear predictors.
        kinds_of_event: The number of columns that `events` returns.
    """

    name: ClassVar[str]
    ratio: ClassVar[str] = ""
    has_intercept: ClassVar[bool] = True
    equations = 1
    kinds_of_event = 1

    @abstractmethod
    def derivatives(self, design: Array, targets: Array, coefficients: Array, *, by_row: bool = False) -> Derivatives:
        """Return the likelihood's derivatives on one site's rows. `by_row` asks for each row's score too."""

    @abstractmethod
    def events(self, targets: Array) -> Array:
        """Return each row's events, with a column for each kind of event that every category must have some of.

        A category with none has no finite coefficient.
        """

    def outcome_values(self, targets: Array) -> Array:
        """Return each row's outcome as one number, by which a site checks that no few patients stand out."""
        return targets if targets.ndim == 1 else targets[:, 0]

    def first_intercept(self, score: float, information: float) -> float | None:
        """Return an intercept to start from, given its derivatives at zero, if a step from zero could overshoot."""
        return None


class GeneralisedLinear(Family):
    """A regression whose rows are independent given their linear predictors."""

    @abstractmethod
    def residuals_and_weights(self, predictors: Array, targets: Array) -> tuple[float, Array, Array]:
        """Return the deviance, each row's residuals (by equation), and its weights (by pair of equations)."""

    def derivatives(self, design: Array, targets: Array, coefficients: Array, *, by_row: bool = False) -> Derivatives:
        deviance, residuals, weights = self.residuals_and_weights(design @ coefficients.T, targets)
        equations = range(self.equations)
        blocks = [[design.T @ (design * weights[:, one, other, None]) for other in equations] for one in equations]
        row_scores = (residuals[:, :, None] * design[:, None, :]).reshape(-1, coefficients.size) if by_row else None
        return Derivatives(deviance, (residuals.T @ design).ravel(), np.block(blocks), row_scores)

    def best_intercepts(self, predictors: Array, targets: Array) -> Array:
        """Return the shift of each linear predictor that fits these rows best.

        If the rows have no event, the best shift is infinite. The result is then so large that the rows have no
        weight, which is the limit.
        """
        shift = np.zeros(self.equations)
        deviance, residuals, weights = self.residuals_and_weights(predictors, targets)
        for _ in range(_MOST_INTERCEPT_STEPS):
            step = np.linalg.pinv(weights.sum(0), hermitian=True) @ residuals.sum(0)
            while np.abs(step).max() > 1e-12:
                tried = self.residuals_and_weights(predictors + shift + step, targets)
                if tried[0] <= deviance + 1e-12 * abs(deviance):
                    break
                step /= 2
            else:
                break
            shift += step
            deviance, residuals, weights = tried
        return shift


class Logistic(GeneralisedLinear):
    """Logistic regression. With more than two classes it is multinomial, with each class against the first."""

    name = "logistic"
    ratio = "odds_ratio"

    def __init__(self, classes: int) -> None:
        self.equations = classes - 1
        self.kinds_of_event = classes

    def residuals_and_weights(self, predictors: Array, targets: Array) -> tuple[float, Array, Array]:
        logits = np.column_stack([np.zeros(len(predictors)), predictors])
        log_chances = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        chances = np.exp(log_chances[:, 1:])
        weights = chances[:, :, None] * (np.eye(self.equations) - chances[:, None, :])
        deviance = -2 * log_chances[np.arange(len(targets)), targets].sum()
        return float(deviance), self.events(targets)[:, 1:] - chances, weights

    def events(self, targets: Array) -> Array:
        return np.eye(self.equations + 1)[targets]


class Linear(GeneralisedLinear):
    """Least squares."""

    name = "linear"
    kinds_of_event = 0

    def residuals_and_weights(self, predictors: Array, targets: Array) -> tuple[float, Array, Array]:
        residuals = targets[:, None] - predictors
        return float(np.square(residuals).sum()), residuals, np.ones((len(targets), 1, 1))

    def events(self, targets: Array) -> Array:
        return np.zeros((len(targets), 0))


class Poisson(GeneralisedLinear):
    """Poisson regression. A row's targets are its count and the logarithm of its exposure."""

    name = "poisson"
    ratio = "rate_ratio"

    def residuals_and_weights(self, predictors: Array, targets: Array) -> tuple[float, Array, Array]:
        counts = targets[:, :1]
        log_means = predictors + targets[:, 1:]
        means = np.exp(log_means)
        halves = counts * (np.log(np.where(counts > 0, counts, 1)) - log_means) - (counts - means)
        return float(2 * halves.sum()), counts - means, means[:, :, None]

    def events(self, targets: Array) -> Array:
        return targets[:, :1]

    def first_intercept(self, score: float, information: float) -> float:
        return float(np.log1p(score / information))  # the logarithm of all the counts over all the exposure


class Cox(Family):
    """Cox regression on one site's risk sets, with Efron's method for ties. A row's targets are its time and event."""

    name = "cox"
    ratio = "hazard_ratio"
    has_intercept = False

    def derivatives(self, design: Array, targets: Array, coefficients: Array, *, by_row: bool = False) -> Derivatives:
        # A shift of all the rows changes nothing, and centring keeps the sums from cancelling.
        design = design - design.mean(0)
        predictors = design @ coefficients[0]
        predictors -= predictors.max()
        risks = np.exp(predictors)
        times, time_of_row = np.unique(targets[:, 0], return_inverse=True)
        died = targets[:, 1] > 0

        def by_time(values: Array, time_of_value: Array) -> Array:
            totals = np.zeros((len(times), *values.shape[1:]))
            np.add.at(totals, time_of_value, values)
            return totals

        # Efron's method gives each death a risk set of its own. The k-th of d tied deaths, from 0, sees all who are at
        # risk at that time, less k / d of each tied patient.
        time_of_death = np.sort(time_of_row[died])
        deaths = np.bincount(time_of_death, minlength=len(times))
        gone = (np.arange(len(time_of_death)) - (deaths.cumsum() - deaths)[time_of_death]) / deaths[time_of_death]
        weighted = risks[:, None] * np.column_stack([np.ones(len(design)), design])
        at_risk = by_time(weighted, time_of_row)[::-1].cumsum(0)[::-1]
        tied = by_time(weighted[died], time_of_row[died])
        in_risk_set = at_risk[time_of_death] - gone[:, None] * tied[time_of_death]
        sizes = in_risk_set[:, :1]
        means = in_risk_set[:, 1:] / sizes

        def over_own_risk_sets(values: Array) -> Array:
            """Add up a value of each risk set for each row, weighted by the row's share of that set."""
            whole = by_time(values / sizes, time_of_death).cumsum(0)[time_of_row]
            lost = by_time(gone[:, None] * values / sizes, time_of_death)[time_of_row]
            return risks[:, None] * (whole - died[:, None] * lost)

        expected = over_own_risk_sets(np.ones_like(sizes))
        martingale: Array = died[:, None] - expected
        row_scores = None
        if by_row:
            mean_at_death = (by_time(means, time_of_death) / np.maximum(deaths, 1)[:, None])[time_of_row]
            row_scores = martingale * design - died[:, None] * mean_at_death + over_own_risk_sets(means)
        return Derivatives(
            deviance=float(2 * (np.log(sizes).sum() - predictors[died].sum())),
            score=design.T @ martingale[:, 0],
            information=design.T @ (design * expected) - means.T @ means,
            row_scores=row_scores,
        )

    def events(self, targets: Array) -> Array:
        return targets[:, 1:]

    def outcome_values(self, targets: Array) -> Array:
        return targets[:, 1]


def with_own_intercept(
    family: GeneralisedLinear, design: Array, targets: Array, coefficients: Array, *, by_row: bool
) -> Derivatives:
    """Return the derivatives of a site's profile likelihood, in which its own intercept has its best value.

    Their total over the sites gives the coefficients and errors of a model with an intercept for each site, and no
    site's intercept leaves it. The intercept's own entries are instead those of one intercept for all the sites, given
    the other coefficients. The model needs that one to predict.
    """
    predictors = design @ coefficients.T
    shifted = coefficients.copy()
    shifted[:, 0] += family.best_intercepts(predictors, targets)
    deviance, score, information, row_scores = family.derivatives(design, targets, shifted, by_row=by_row)
    intercepts = np.arange(family.equations) * design.shape[1]
    explained = np.linalg.pinv(information[np.ix_(intercepts, intercepts)], hermitian=True) @ information[intercepts]
    score = score - score[intercepts] @ explained
    information = information - information[:, intercepts] @ explained
    if row_scores is not None:
        row_scores = row_scores - row_scores[:, intercepts] @ explained
    _, residuals, weights = family.residuals_and_weights(predictors, targets)
    score[intercepts] = residuals.sum(0)
    information[intercepts] = information[:, intercepts] = 0
    information[np.ix_(intercepts, intercepts)] = weights.sum(0)
    return Derivatives(deviance, score, information, row_scores)
