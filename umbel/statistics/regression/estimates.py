"""From the coefficients of standardised inputs to a paper's table: the columns' own units, errors and intervals."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from umbel.statistics.regression.fit import Estimates, Term, exponential
from umbel.statistics.regression.iteration import Progress, residual_degrees
from umbel.statistics.regression.model import OVERFLOW, Regression
from umbel.statistics.solver import Array


def estimates_of(regression: Regression, progress: Progress) -> Estimates:
    """Return a fit as it stands. It has ratios only once it has converged, and errors only without a penalty."""
    deviance = progress.deviance * regression.target.scale**2
    return Estimates(
        rows=int(progress.sizes[0]),
        patients=int(progress.sizes[1]),
        events=[round(each) for each in progress.events.tolist()],
        deviance=deviance if progress.deviance < OVERFLOW else None,
        errors=_kind_of_errors(regression, progress),
        terms=[
            term for equation in range(regression.family.equations) for term in _terms(regression, progress, equation)
        ],
    )


def _kind_of_errors(regression: Regression, progress: Progress) -> Literal["model", "robust"] | None:
    if not progress.has_converged or regression.penalty or residual_degrees(regression, progress) < 1:
        return None
    return "robust" if progress.is_robust else "model"


def _terms(regression: Regression, progress: Progress, equation: int) -> Iterator[Term]:
    """Yield one equation's terms in the order of the inputs, and the intercept last."""
    design = regression.design
    outcome = regression.outcomes[equation]
    references = design.references(progress.totals)
    place_of = {column: place for place, column in enumerate(progress.estimated)}
    intercept = np.zeros(len(place_of))  # the multiples of the coefficients that add up to the intercept in own units
    for encoding, start in zip(design.encodings, design.starts, strict=False):
        factor = design.factors.get(encoding.name)
        for column in [*factor.levels, factor.missing] if factor else [start]:
            term = Term(outcome=outcome, column=encoding.name, category=design.labels[column][1])
            if column in place_of:
                multiples = np.zeros(len(place_of))
                multiples[place_of[column]] = 1 / encoding.scale
                intercept -= encoding.mean * multiples
                yield _estimated(term, regression, progress, equation, multiples)
            elif column in references:
                ratio = 1.0 if regression.family.ratio and progress.has_converged else None
                yield term.model_copy(update={"is_reference": True, "coefficient": 0.0, "ratio": ratio})
            elif not factor:
                yield term
    if regression.family.has_intercept:
        intercept[0] = 1
        yield _estimated(Term(outcome=outcome, column=design.labels[0][0]), regression, progress, equation, intercept)


def _estimated(term: Term, regression: Regression, progress: Progress, equation: int, multiples: Array) -> Term:
    """Fill in a term whose coefficient is the sum of these `multiples` of one equation's estimated coefficients."""
    from scipy import special

    is_intercept = regression.family.has_intercept and bool(multiples[0])
    multiples = multiples * regression.target.scale
    value = float(multiples @ progress.coefficients[equation]) + (regression.target.mean if is_intercept else 0)
    found = {"coefficient": value}
    if regression.family.ratio and progress.has_converged:
        found["ratio"] = exponential(value)
    errors = _kind_of_errors(regression, progress)
    if errors is None or (is_intercept and regression.site_intercepts):
        return term.model_copy(update=found)
    used = np.flatnonzero(multiples)
    own = equation * len(multiples) + used
    variance = float(multiples[used] @ progress.covariance[np.ix_(own, own)] @ multiples[used])
    degrees = math.inf
    if regression.is_least_squares and errors == "model":
        degrees = residual_degrees(regression, progress)
        variance *= progress.deviance / degrees
    error = math.sqrt(max(variance, 0))
    reach = float(special.stdtrit(degrees, 0.975)) * error
    shown = exponential if regression.family.ratio else float
    found |= {"standard_error": error, "lower": shown(value - reach), "upper": shown(value + reach)}
    found["p_value"] = float(2 * special.stdtr(degrees, -abs(value) / error)) if error else float(not value)
    return term.model_copy(update=found)
