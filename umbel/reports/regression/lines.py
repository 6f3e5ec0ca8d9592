"""The lines that a regression's table and its forest plot share, with their labels, their units and their rounding."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from umbel.statistics.regression.design import INTERCEPT
from umbel.statistics.regression.fit import Fit, Term, exponential

# Beyond these logarithms, the ratio for one unit is too near to 1, or too far from it, to be read.
_LEAST_EFFECT = 0.001
_MOST_EFFECT = 20.0
_MOST_DECIMALS = 8


@dataclass(frozen=True)
class Estimate:
    """A ratio, or the coefficient of a model without ratios, with any 95% interval."""

    value: float
    lower: float | None
    upper: float | None
    is_ratio: bool

    def text(self) -> str:
        """Return the estimate as in "0.81 (0.73 to 0.90)", with as many decimals as tell its limits apart."""
        if self.lower is None or self.upper is None:
            return self._number(self.value, self._decimals(abs(self.value - 1 if self.is_ratio else self.value)))
        decimals = self._decimals(self.upper - self.lower)
        if self.is_ratio and any(1 == round(each, decimals) != each for each in (self.lower, self.upper)):
            decimals = max(decimals, 3)  # so that the reader sees whether the interval holds 1
        value, lower, upper = (self._number(each, decimals) for each in (self.value, self.lower, self.upper))
        return f"{value} ({lower} to {upper})"

    def _decimals(self, width: float) -> int:
        """Return the decimals at which the last digit is small against `width`."""
        if not 0 < width < math.inf:
            return 2
        least, steps = (2, 3) if self.is_ratio else (0, 30)
        return max(least, math.ceil(math.log10(steps) - math.log10(width)))

    def _number(self, number: float, decimals: int) -> str:
        if math.isinf(number):
            return with_minus("∞" if number > 0 else "-∞")
        if self.is_ratio and number >= 100:
            decimals = 0
        elif self.is_ratio and 0 < number < 0.01:
            decimals = max(decimals, -math.floor(math.log10(number)))
        if abs(number) >= (1e5 if self.is_ratio else 1e12) or (decimals > 5 and abs(number) < 1e-4):
            return with_minus(f"{number:.2e}")
        return with_minus(f"{number:z.{min(decimals, _MOST_DECIMALS)}f}")


@dataclass(frozen=True)
class Line:
    """One line of the table or the plot.

    Attributes:
        label: The name of an outcome, a column or a level.
        term: The coefficient that the line shows, or None for a heading.
        is_level: Whether the line is a level of the column in the heading above it.
        units: How many of the column's own units the line's ratio is for.
    """

    label: str
    term: Term | None = None
    is_level: bool = False
    units: float = 1.0


def lines_of(fit: Fit) -> Iterator[Line]:
    """Yield a line for each term but the intercept, with a heading over each column of categories."""
    terms = [term for term in fit.estimates.terms if term.column != INTERCEPT]
    has_several_outcomes = len({term.outcome for term in terms}) > 1
    for outcome, of_outcome in itertools.groupby(terms, lambda term: term.outcome):
        if has_several_outcomes:
            yield Line(f"Outcome: {outcome}")
        for column, of_column in itertools.groupby(of_outcome, lambda term: term.column):
            first, *others = of_column
            if others or first.category:
                yield Line(column)
                yield from (Line(term.category, term, is_level=True) for term in (first, *others))
            elif fit.ratio and (units := _readable_units(first)) != 1:
                count = f"{units:,.0f}" if 1 < units < 1e10 else f"{units:g}"
                yield Line(f"{column}, per {count} units", first, units=units)
            else:
                yield Line(column, first)


def estimate_of(term: Term, fit: Fit, units: float = 1.0) -> Estimate | None:
    """Return a term's estimate for this many units of its column, or None if it is a reference or has none."""
    if term.is_reference or term.coefficient is None:
        return None
    if not fit.ratio:
        return Estimate(term.coefficient, term.lower, term.upper, is_ratio=False)
    if term.ratio is None:
        return None
    limits: list[float | None] = [None, None]
    if term.lower and term.upper and units == 1:
        limits = [term.lower, term.upper]
    elif term.standard_error is not None:  # the stored limits may have overflowed
        limits = [exponential((term.coefficient + z * term.standard_error) * units) for z in (-1.959964, 1.959964)]
    return Estimate(exponential(term.coefficient * units), limits[0], limits[1], is_ratio=True)


def cells_of(term: Term | None, fit: Fit, units: float = 1.0) -> list[str]:
    """Return a term's estimate and its p-value as text."""
    if term is None:
        return ["", ""]
    if estimate := estimate_of(term, fit, units):
        return [estimate.text(), p_text(term.p_value)]
    return ["reference" if term.is_reference else "not estimated", ""]


def estimate_name(fit: Fit) -> str:
    """Return what the fit's estimates are called, such as "Odds ratio"."""
    return fit.ratio.replace("_", " ").capitalize() or "Coefficient"


def estimate_heading(fit: Fit) -> str:
    return f"{estimate_name(fit)} (95% CI)" if fit.estimates.errors else estimate_name(fit)


def p_text(p_value: float | None) -> str:
    if p_value is None:
        return ""
    if p_value < 0.001:
        return "<0.001"
    if p_value > 0.99:
        return ">0.99"
    return f"{p_value:.{3 if p_value < 0.1 else 2}f}"


def with_minus(number: str) -> str:
    """Give a number a true minus sign, since a spreadsheet takes a cell that begins with "-" for a formula."""
    return number.replace("-", "\N{MINUS SIGN}")


def _readable_units(term: Term) -> float:
    """Return 1, or the power of ten of a column's units for which its ratio is about 1.1 to 3."""
    effect = max(abs(term.coefficient or 0), 2 * (term.standard_error or 0))
    if not 1e-100 < effect < 1e100 or _LEAST_EFFECT <= effect <= _MOST_EFFECT:
        return 1.0
    return 10.0 ** (-1 - math.floor(math.log10(effect)))
