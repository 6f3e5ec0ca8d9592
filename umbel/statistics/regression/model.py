"""A regression as both ends know it, and the shapes of its question and answer."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from umbel.data.tables.preprocessing import Encoding
from umbel.statistics.regression.design import Design
from umbel.statistics.regression.families import Family, Linear
from umbel.statistics.solver import Array, Arrays

MOST_ROUNDS = 50
MOST_COLUMNS = 1000  # of the full design, over all equations. An answer grows with the square of this.
LARGEST_COEFFICIENT = 100.0  # on standardised inputs
OVERFLOW = 1e24  # the deviance that a site sends if its sums are too large, so that the server halves its step
# Two fits are made side by side, so that filling in missing cells can't mislead unnoticed.
ALL_ROWS = 0
COMPLETE_ROWS = 1


class Asked(IntEnum):
    """What the server wants of the sites for one of the two fits."""

    NOTHING = 0
    DERIVATIVES = 1
    PATIENT_SCORES = 2  # the sum over the patients of the outer product of each one's score, for robust errors
    GAPS = 3  # only whether the site has incomplete rows, and whether it withholds the sums over the complete ones


class Sums(NamedTuple):
    """One fit's part of an answer. A real site's are over its training rows, and the server's over all the sites'.

    Attributes:
        sizes: The numbers of rows, of patients, of sites with any rows, and of sites that withhold these sums. For
            `Asked.GAPS` the first two are zero, and the third counts the sites with any incomplete rows.
        totals: The sum of each column of the design.
        squares: The sum of each column's squares.
        events: For each kind of event, the sum of each column over the events.
        deviance: The deviance at the coefficients that the server sent.
        score: The gradient of the log-likelihood there.
        matrix: The upper triangle of the information matrix, or of the matrix for robust errors.
    """

    sizes: Array
    totals: Array
    squares: Array
    events: Array
    deviance: Array
    score: Array
    matrix: Array

    def whole_matrix(self) -> Array:
        whole = np.zeros((len(self.score),) * 2)
        upper = np.triu_indices(len(self.score))
        whole[upper] = whole.T[upper] = self.matrix
        return whole


@dataclass(frozen=True, kw_only=True)
class Regression:
    """The regression that a study fits.

    Attributes:
        family: Its likelihood.
        design: Its inputs.
        outcomes: What each equation predicts, as a result names it.
        target: The mean and scale by which the outcome was standardised. Only linear regression has any.
        penalty: The weight of the ridge penalty on the coefficients of the standardised inputs.
        site_intercepts: Whether each site has an intercept of its own.
    """

    family: Family
    design: Design
    outcomes: tuple[str, ...]
    target: Encoding
    penalty: float = 0.0
    site_intercepts: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the coefficients of the full design."""
        return self.family.equations, self.design.width

    @property
    def is_least_squares(self) -> bool:
        """Whether the rows' weights are the same at any coefficients, so that one step of any length is exact."""
        return isinstance(self.family, Linear)

    @property
    def compares_within_sites(self) -> bool:
        """Whether the fit ignores all differences between the sites, as Cox's strata and the sites' intercepts do."""
        return self.site_intercepts or not self.family.has_intercept

    def no_sums(self) -> Sums:
        equations, width = self.shape
        size = equations * width
        events = np.zeros((self.family.kinds_of_event, width))
        vectors = np.zeros(size), np.zeros(size * (size + 1) // 2)
        return Sums(np.zeros(4, np.int64), np.zeros(width), np.zeros(width), events, np.zeros(()), *vectors)


def stacked(fits: list[Sums]) -> Arrays:
    """Return the two fits' sums as the named parts of one answer."""
    return {name: np.stack(arrays) for name, *arrays in zip(Sums._fields, *fits, strict=True)}


def sums_of(fit: int, parts: Arrays) -> Sums:
    """Return one fit's sums from the named parts of an answer."""
    return Sums(**{name: parts[name][fit] for name in Sums._fields})
