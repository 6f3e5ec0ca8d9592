"""The statistics that a site reports for each column of its table, and how they are merged across sites."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from umbel.common.config.settings import Settings
from umbel.common.errors import UsageError
from umbel.data.tables.cells import Cells, Count
from umbel.data.tables.checks.grid import numeric_columns
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, Series, as_categories, is_numeric, pandas
from umbel.data.tables.profiles import FEWEST_AT_AN_END, MOST_CODE, WIDEST_CODES, Profile, profile_of, summed

MAX_COLUMNS = 200_000
MAX_CATEGORIES = 200  # a column with more is free text or an identifier, and none of its values is reported
QUANTILES = {"min": 0, "p5": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}
_BINS = 20
_NO_CELLS = Cells()


class Column(Settings):
    """One column's statistics, at one site or pooled. The kind is `unknown` if too few patients have a value.

    A site hides any statistic that rests on only a few patients, or that would expose them when subtracted from a
    total.
    """

    name: str = Field(max_length=1000)
    kind: Literal["number", "category", "text", "identifier", "mixed", "unknown"]
    count: Count = 0  # of the filled cells
    missing: Count = 0
    mean: float = 0.0
    squares: float = Field(0.0, ge=0)  # the sum of the squared deviations from the mean
    cells: Cells = Field(default_factory=lambda: _NO_CELLS)
    profile: Profile = Field(default_factory=Profile)  # by which a site compares itself with the others
    exact: bool = True  # whether each cell of the histogram holds a single distinct value
    categories: dict[str, Count] = Field(
        default_factory=dict
    )  # the count of each label that is common enough to report
    hidden_categories: tuple[str, ...] = ()  # labels whose count omits a site that had to hide its own
    has_unnamed: bool = False  # some labels are too rare to report, so a total over sites may lack patients of any
    hides_missing: bool = False  # a few missing cells are counted as filled
    hides_moments: bool = False  # a few patients differ from the commonest value, and are counted as having it
    outdated: bool = False  # these are earlier statistics, repeated because only a few patients have changed
    # The same statistics with no count hidden, if any is. They go only into a masked total, so no dump includes them.
    # A rare label can be a patient's name, so their `categories` are keyed by digests, which the site may store.
    unhidden: "Column | None" = Field(None, exclude=True, repr=False)

    def for_masked_total(self) -> "Column":
        """Return the statistics with their exact counts, for a sum in which the server sees only the total."""
        if self.unhidden is None:
            return self
        return self.unhidden.model_copy(update={"name": self.name, "outdated": self.outdated})

    def count_of(self, label: str) -> int:
        """Return a category's count, whether it is kept under its label or under the label's digest."""
        return self.categories.get(label) or self.categories.get(_label_digest(label), 0)

    @property
    def std(self) -> float | None:
        return math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else None

    def described(self) -> dict[str, Any]:
        """Return this column's statistics as a dict for `umbel stats --json`, without those withheld for privacy."""
        rows = self.count + self.missing
        found: dict[str, Any] = {"kind": self.kind, "count": self.count, "missing": self.missing}
        found["missing_share"] = self.missing / rows if rows else None
        if self.hides_missing:
            found |= {"count": None, "missing": None, "missing_share": None, "missing_over": self.missing}
        if self.outdated:
            found["outdated"] = True
        found |= {"mean": None, "std": None}
        if self.kind == "number" and not self.hides_moments:
            found |= {"mean": self.mean, "std": self.std}
        if self.kind == "category":
            reported = {label: count for label, count in self.categories.items() if label not in self.hidden_categories}
            found |= {"categories": reported, "withheld": self.count - sum(reported.values())}
        if self.kind == "number" and self.cells.total and not self.hides_moments:
            quantiles = dict(zip(QUANTILES, self.cells.quantiles(QUANTILES.values()), strict=True))
            counts, edges = np.histogram(self.cells.values, _BINS, weights=self.cells.counts)
            found |= {name: value for name, value in quantiles.items() if self.exact or name not in ("min", "max")}
            found |= {"exact": self.exact, "histogram": {"edges": edges.tolist(), "counts": counts.tolist()}}
        return found


class Description(Settings):
    """A site's report on its table: the site's name and each column's statistics.

    Under secure aggregation the columns have their names, kinds and category labels, but no real counts or means.
    """

    site: str = Field("", max_length=100)
    columns: list[Column] = Field(max_length=MAX_COLUMNS)
    least: int = Field(1, ge=1, le=10**9)  # the site's `policy.min_cell_size`, which the totals' reader applies too


def require_few_columns(count: int) -> None:
    """Raise `UsageError` for a table that is wider than Umbel takes."""
    if count > MAX_COLUMNS:
        raise UsageError(
            f"The table has {count:,} columns, and the most is {MAX_COLUMNS:,}. Choose some in task.features.",
            code="too-many-columns",
        )


def summarise(
    frame: Frame,
    identifiers: Collection[str] = (),
    *,
    patients: NDArray[np.int64] | None = None,
    least: int = 1,
    most: int | None = None,
    for_masked_total: bool = False,
) -> list[Column]:
    """Return the statistics of each column of `frame`, leaving out whatever would expose a few patients.

    Args:
        frame: A site's table.
        identifiers: The text columns that identify patients. Only their counts of filled and missing cells are given.
        patients: Each row's patient. None means that each row is another patient.
        least: The fewest patients that a statistic may rest on.
        most: The most cells in a numeric column's histogram.
        for_masked_total: Whether a column that hides a count also gets its exact counts, in `Column.unhidden`.
    """
    describer = _Describer(np.arange(len(frame)) if patients is None else patients, least, most)
    columns = []
    for name, cells in frame.items():
        is_identifier = str(name) in identifiers
        column = describer.column(str(name), cells, is_identifier)
        if for_masked_total and (unhidden := describer.unhidden(column, cells, is_identifier)):
            column = column.model_copy(update={"unhidden": unhidden})
        columns.append(column)
    return columns


def summarise_briefly(frame: Frame, identifiers: Collection[str] = ()) -> list[Column]:
    """Return the statistics of each column of `frame` without histograms or least sizes, which is much quicker."""
    numeric = numeric_columns(frame)
    cells = frame.iloc[:, numeric].to_numpy(np.float64, na_value=np.nan)
    counts = (~np.isnan(cells)).sum(0)
    means = np.nansum(cells, 0) / np.maximum(counts, 1)
    lowest, highest = np.fmin.reduce(cells, 0, initial=np.inf), np.fmax.reduce(cells, 0, initial=-np.inf)
    squares = np.where(lowest < highest, np.nansum(np.square(cells - means), 0), 0.0)
    are_codes = (counts > 0) & (lowest >= 0) & (highest <= MOST_CODE) & ~(np.floor(cells) < cells).any(0)
    are_codes &= highest - lowest <= WIDEST_CODES
    are_codes &= np.minimum((cells == lowest).sum(0), (cells == highest).sum(0)) >= FEWEST_AT_AN_END
    numbers = zip(*(each.tolist() for each in (counts, means, squares, are_codes, lowest, highest)), strict=True)
    texts = iter(summarise(frame.iloc[:, ~numeric], identifiers))
    columns = []
    for name, is_number in zip(map(str, frame.columns), numeric.tolist(), strict=True):
        if not is_number:
            columns.append(next(texts))
            continue
        count, mean, square, is_coded, low, high = next(numbers)
        profile = profile_of(count, mean, square, (int(low), int(high)) if is_coded else None)
        sizes = {"name": name, "kind": "number" if count else "unknown", "count": count, "missing": len(frame) - count}
        columns.append(Column(**sizes, mean=mean, squares=square, profile=profile))
    return columns


def merged(sites: Iterable[Sequence[Column]]) -> list[Column]:
    """Return the statistics of all the sites' rows together. A site that lacks a column adds nothing to it."""
    alike = defaultdict(list)
    for columns in sites:
        for column in columns:
            alike[column_key(column.name)].append(column)
    return [_merged(parts) for parts in alike.values()]


class _Describer:
    """Computes the statistics of one table's columns, hiding any that rests on fewer than `least` patients."""

    def __init__(self, patients: NDArray[np.int64], least: int, most: int | None) -> None:
        self._patients = patients
        self._least = least
        self._most = most

    def column(self, name: str, column: Series, is_identifier: bool) -> Column:
        filled = column.notna().to_numpy()
        unknown = Column(name=name, kind="unknown", missing=len(column))  # so that the filled cells aren't counted
        if not filled.any() or self._are_few(self._patients[filled]):
            return unknown
        hidden = int((~filled).sum()) if self._are_few(self._patients[~filled]) else 0
        count = int(filled.sum()) + hidden
        described = partial(Column, name=name, count=count, missing=len(column) - count, hides_missing=bool(hidden))
        if is_numeric(column):
            numbers = self._numbers(column[filled].to_numpy(np.float64), self._patients[filled], hidden)
            return described(kind="number", **numbers) if numbers else unknown
        if is_identifier:
            return described(kind="identifier")
        codes, labels = pandas().factorize(as_categories(column), sort=True)
        if len(labels) > MAX_CATEGORIES:
            return described(kind="text")
        return described(kind="category", **self._categories(codes, list(map(str, labels)), bool(hidden)))

    def unhidden(self, told: Column, column: Series, is_identifier: bool) -> Column | None:
        """Return the statistics `told` with exact counts, or None if they hide none. Moments keep their least size."""
        filled = column.notna().to_numpy()
        if not is_numeric(column):
            if told.hides_missing or told.has_unnamed or (told.kind == "unknown" and filled.any()):
                exact = _Describer(self._patients, 1, self._most).column(told.name, column, is_identifier)
                counts = {_label_digest(label): count for label, count in exact.categories.items()}
                return exact.model_copy(update={"categories": counts})
        elif told.hides_missing:
            numbers = self._numbers(column[filled].to_numpy(np.float64), self._patients[filled], hidden=0)
            return Column(
                name=told.name, kind="number", count=int(filled.sum()), missing=int((~filled).sum()), **numbers
            )
        return None

    def _are_few(self, patients: NDArray[np.int64]) -> bool:
        return self._least > 1 and 0 < len(np.unique(patients)) < self._least

    def _few_stand_out(self, numbers: NDArray[Any], patients: NDArray[np.int64]) -> bool:
        """Return whether all but a few patients share one value, so that the mean would expose those few patients."""
        return self._least > 1 and self._are_few(patients[numbers != _commonest(numbers)])

    def _numbers(self, numbers: NDArray[Any], patients: NDArray[np.int64], hidden: int) -> dict[str, Any]:
        """Return a numeric column's mean, spread and histogram as `Column` fields, less any that expose few patients.

        `hidden` is a count of missing values that is too small to report, so the histogram counts them as present.
        """
        if self._few_stand_out(numbers, patients):
            usual = _commonest(numbers)
            if self._are_few(patients[numbers == usual]):
                return {}
            return {"mean": usual, "exact": False, "hides_moments": True}
        cells = Cells.of(
            numbers,
            patients=patients,
            least=self._least,
            most=self._most,
            is_safe=lambda *cell: not self._few_stand_out(*cell),
        )
        mean = float(numbers.mean())
        squares = float(np.square(numbers - mean).sum()) if np.ptp(numbers) else 0.0
        profile = profile_of(len(numbers), mean, squares, self._codes(numbers, patients))
        if hidden:
            cells.counts[int(np.argmax(cells.counts))] += hidden
            squares *= (len(numbers) + hidden - 1) / (len(numbers) - 1)  # keeps the standard deviation
        exact = self._least == 1 and (self._most is None or len(np.unique(numbers)) <= self._most)
        return {"mean": mean, "squares": squares, "cells": cells, "exact": exact, "profile": profile}

    def _codes(self, numbers: NDArray[Any], patients: NDArray[np.int64]) -> tuple[int, int] | None:
        """Return the lowest and highest of a column of a few whole numbers, unless only a few patients have either."""
        low, high = numbers.min(), numbers.max()
        if low < 0 or high > MOST_CODE or high - low > WIDEST_CODES or (numbers % 1).any():
            return None
        ends = [patients[numbers == end] for end in (low, high)]
        return None if any(len(end) < FEWEST_AT_AN_END or self._are_few(end) for end in ends) else (int(low), int(high))

    def _categories(self, codes: NDArray[np.int64], labels: list[str], hides_missing: bool) -> dict[str, Any]:
        """Return a categorical column's label counts as `Column` fields, hiding any that would expose a few patients.

        `codes` has each row's index in `labels`, or -1 for a missing value.
        """
        owners = np.unique((codes + 1j * self._patients)[codes >= 0]).real if self._least > 1 else codes[codes >= 0]
        common = np.flatnonzero(np.bincount(owners.astype(np.int64)) >= self._least).tolist()
        counts = np.bincount(codes[codes >= 0], minlength=len(labels))
        reported = {labels[code]: int(counts[code]) for code in common}
        rest = ~np.isin(codes, common if hides_missing else [*common, -1])
        found = {"categories": reported, "has_unnamed": len(common) < len(labels)}
        if not (reported and self._are_few(self._patients[rest])):
            return found
        smallest = min(reported, key=reported.__getitem__)  # or subtraction from the total would expose the few others
        return found | {"categories": reported | {smallest: 0}, "hidden_categories": (smallest,)}


def _label_digest(label: str) -> str:
    return hashlib.sha256(label.encode(errors="surrogatepass")).hexdigest()


def _commonest(numbers: NDArray[Any]) -> float:
    values, counts = np.unique(numbers, return_counts=True)
    return float(values[counts.argmax()])


def _merged(parts: Sequence[Column]) -> Column:
    count = sum(part.count for part in parts)
    sizes: dict[str, Any] = {"name": parts[0].name, "count": count, "missing": sum(part.missing for part in parts)}
    sizes["hides_missing"] = any(part.hides_missing for part in parts)
    sizes["outdated"] = any(part.outdated for part in parts)
    kinds = {part.kind for part in parts} - {"unknown"}
    if kinds == {"number"} and count:
        mean = math.fsum(part.mean * (part.count / count) for part in parts)
        squares = math.fsum(part.squares + part.count * (part.mean - mean) ** 2 for part in parts)
        cells = Cells.summed(part.cells for part in parts) if any(part.cells.counts for part in parts) else _NO_CELLS
        profile = summed(part.profile for part in parts)
        flags = {"exact": all(part.exact for part in parts), "hides_moments": any(part.hides_moments for part in parts)}
        return Column(**sizes, kind="number", mean=mean, squares=squares, cells=cells, profile=profile, **flags)
    categories: Counter[str] = Counter()
    for part in parts:
        categories.update(part.categories)
    if kinds == {"category"} and len(categories) <= MAX_CATEGORIES:
        hidden = {label for part in parts for label in part.hidden_categories}
        # A site's unnamed labels may be any that it has not reported, so the totals of those could be too low.
        hidden.update(*(categories.keys() - part.categories.keys() for part in parts if part.has_unnamed))
        counts = dict(sorted(categories.items()))
        return Column(**sizes, kind="category", categories=counts, hidden_categories=tuple(sorted(hidden)))
    if "identifier" in kinds:
        return Column(**sizes, kind="identifier")
    return Column(**sizes, kind="unknown" if not count else "mixed" if "number" in kinds else "text")
