"""The columns of a regression's design matrix, and which of them get a coefficient.

Every site computes its sums on the full design: the intercept, each number, each category's every level, and for each
category whether it is missing. Only the server knows which levels anybody has, so only it picks the references.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from umbel.data.tables.preprocessing import Encoding
from umbel.statistics.solver import Array

INTERCEPT = "(intercept)"
MISSING = "(missing)"
_DEPENDENT = 1e-10  # a column is collinear if the earlier ones leave less than this share of its variation


class Factor(NamedTuple):
    """A categorical input: the design's columns for its levels, and the one that marks a missing cell."""

    levels: range
    missing: int


@dataclass(frozen=True)
class Design:
    """The full design matrix of a table whose inputs have these encodings."""

    encodings: Sequence[Encoding]

    @cached_property
    def starts(self) -> list[int]:
        """The first column of each encoding, and last the first column after them all."""
        return np.cumsum([1, *(each.width for each in self.encodings)]).tolist()

    @cached_property
    def factors(self) -> dict[str, Factor]:
        found: dict[str, Factor] = {}
        for encoding, start in zip(self.encodings, self.starts, strict=False):
            if encoding.categories is not None:
                found[encoding.name] = Factor(range(start, start + encoding.width), self.starts[-1] + len(found))
        return found

    @property
    def width(self) -> int:
        return self.starts[-1] + len(self.factors)

    @property
    def usual_coefficients(self) -> int:
        """The coefficients of one equation, if every level occurs and no category is missing."""
        return self.starts[-1] - sum(bool(factor.levels) for factor in self.factors.values())

    @cached_property
    def labels(self) -> list[tuple[str, str]]:
        """The table's column and the category, or "", of each of the design's columns."""
        labels = [(INTERCEPT, "")]
        for encoding in self.encodings:
            labels += [
                (encoding.name, level) for level in (("",) if encoding.categories is None else encoding.categories)
            ]
        return labels + [(name, MISSING) for name in self.factors]

    def marks_missing(self, column: int) -> bool:
        return column >= self.starts[-1]

    def is_level(self, column: int) -> bool:
        """Return whether a column of the design marks a category's level, or its missing cells."""
        return column > 0 and self.labels[column][0] in self.factors

    def name_of(self, column: int) -> str:
        """Return a column of the design as a message names it."""
        name, level = self.labels[column]
        if not column:
            return "the intercept"
        return f"{name!r} = {level!r}" if self.is_level(column) else repr(name)

    def matrix(self, inputs: Array) -> Array:
        """Return the design matrix of a site's inputs. A missing number gets the mean, which is zero."""
        matrix = np.ones((len(inputs), self.width))
        matrix[:, 1 : self.starts[-1]] = inputs
        for levels, missing in self.factors.values():
            matrix[:, missing] -= matrix[:, levels.start : levels.stop].sum(1)
        return np.nan_to_num(matrix, copy=False)

    def are_complete(self, inputs: Array) -> Array:
        """Return whether each row has a value in every column that has any."""
        complete: Array = np.isnan(inputs).sum(1) == 0
        for levels, _ in self.factors.values():
            if levels:
                complete &= inputs[:, levels.start - 1 : levels.stop - 1].any(1)
        return complete

    def references(self, totals: Array) -> list[int]:
        """Return each category's first level that any row has. `totals` are the sums of the design's columns."""
        present = (
            [column for column in (*levels, missing) if totals[column]] for levels, missing in self.factors.values()
        )
        return [columns[0] for columns in present]

    def coding(self, estimated: Sequence[int], totals: Array) -> Array:
        """Return the matrix that turns the coefficients of the `estimated` columns into those of the full design.

        A missing category with no coefficient of its own counts as the mean of the levels, as a missing number does.
        """
        coding = np.eye(self.width)[:, estimated]
        for levels, missing in self.factors.values():
            if missing not in estimated and (known := totals[levels].sum()):
                coding[missing] = totals[levels] / known @ coding[levels]
        return coding


def first_dependent(information: Array) -> tuple[int, list[int]] | None:
    """Find the first column of a design that is a linear combination of the earlier ones, from its information matrix.

    Return the column's place and the places of those that it combines, or None if the columns are independent.
    """
    diagonal = information.diagonal()
    factor = np.zeros_like(information)  # Cholesky's, which grows by a column at a time
    for place in range(len(information)):
        rest = information[place:, place] - factor[place:, :place] @ factor[place, :place]
        if diagonal[place] <= _DEPENDENT**2 * diagonal.max():
            return place, []
        if rest[0] <= _DEPENDENT * diagonal[place]:
            multiples = np.linalg.solve(factor[:place, :place].T, factor[place, :place])
            shares = np.abs(multiples) * np.sqrt(diagonal[:place] / diagonal[place])
            return place, np.flatnonzero(shares > 1e-4).tolist()
        factor[place:, place] = rest / np.sqrt(rest[0])
    return None
