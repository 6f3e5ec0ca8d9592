"""A table as one matrix of numbers, so that a check can look at all its columns at once."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from umbel.data.tables.frames import Frame, as_categories, pandas

Numbers = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Grid:
    """A table's cells as a matrix with one row for each of the table's columns. A missing cell is NaN.

    Attributes:
        names: The columns' names.
        cells: The numbers. A text column has each cell's index in its `labels`.
        labels: The distinct texts of each text column, by the column's place in `names`.
        patients: A number for the patient of each of the table's rows.
    """

    names: Sequence[str]
    cells: Numbers
    labels: Mapping[int, Sequence[str]]
    patients: NDArray[np.int64]

    @classmethod
    def of(cls, frame: Frame, patients: NDArray[Any] | None = None) -> Self:
        numeric = numeric_columns(frame)
        cells = np.empty(frame.shape[::-1])
        cells[numeric] = frame.iloc[:, numeric].to_numpy(np.float64, na_value=np.nan).T
        labels = {}
        for place in np.flatnonzero(~numeric).tolist():
            codes, texts = pandas().factorize(as_categories(frame.iloc[:, place]))
            cells[place] = np.where(codes < 0, np.nan, codes)
            labels[place] = list(map(str, texts))
        owners = np.arange(len(frame)) if patients is None else pandas().factorize(patients)[0]
        return cls(list(map(str, frame.columns)), cells, labels, owners)

    def take(self, rows: NDArray[np.int64]) -> Self:
        """Return the grid of some of the table's rows."""
        return replace(self, cells=self.cells[:, rows], patients=self.patients[rows])

    def patients_in(self, rows: Mask) -> int:
        """Return how many patients the chosen rows belong to."""
        return len(np.unique(self.patients[rows]))

    def filled(self, place: int) -> Mask:
        return ~np.isnan(self.cells[place])

    def tally(self, place: int) -> tuple[Numbers, NDArray[np.int64]]:
        """Return a column's distinct values in ascending order, and how often each occurs."""
        return np.unique(self._ordered[place, : self.counts[place]], return_counts=True)

    def has_step(self, factor: float) -> Mask:
        """Return whether each column has a value that is at least `factor` times the next lower one."""
        return np.asarray((self._ordered[:, 1:] >= factor * self._ordered[:, :-1]).any(1))

    @cached_property
    def is_number(self) -> Mask:
        return ~np.isin(np.arange(len(self.names)), list(self.labels))

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """Each column's number of filled cells."""
        return (~np.isnan(self.cells)).sum(1)

    @cached_property
    def distinct(self) -> NDArray[np.int64]:
        """Each column's number of different values."""
        return (self._ordered[:, 1:] > self._ordered[:, :-1]).sum(1) + (self.counts > 0)

    @cached_property
    def is_whole(self) -> Mask:
        """Whether each column holds numbers without a fraction."""
        return self.is_number & ~(np.floor(self.cells) < self.cells).any(1)

    @cached_property
    def lowest(self) -> Numbers:
        return self._ordered[:, 0]

    @cached_property
    def highest(self) -> Numbers:
        return self._ordered[np.arange(len(self.names)), self.counts - 1]

    @cached_property
    def _ordered(self) -> Numbers:
        return np.sort(self.cells, axis=1)


def numeric_columns(frame: Frame) -> Mask:
    """Return whether each of a frame's columns holds numbers, without taking any column out of the frame."""
    return np.array([dtype.kind in "iuf" for dtype in frame.dtypes], bool)


def places(chosen: Mask) -> list[int]:
    return np.flatnonzero(chosen).tolist()


def words_of(name: str) -> list[str]:
    """Return the lower-case words of a column's name, so that "PatientID" and "patient.id" give the same."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
