"""What a site tells of each column, and the sum of that over the sites."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from umbel.common.config.settings import Settings
from umbel.tables.cells import Cells, Count
from umbel.tables.dialect import column_key
from umbel.tables.frames import Frame, Series, as_categories, is_numeric

MAX_CATEGORIES = 200  # a column with more is free text or an identifier, and none of its values is told
QUANTILES = {"min": 0, "p5": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}
_BINS = 20


class Column(Settings):
    """One column's statistics. Its kind is `unknown` where too few cells are filled to tell of them."""

    name: str = Field(max_length=1000)
    kind: Literal["number", "category", "text", "mixed", "unknown"]
    count: Count = 0  # of the filled cells
    missing: Count = 0
    mean: float = 0.0
    squares: float = Field(0.0, ge=0)  # the sum of the squared deviations from the mean
    cells: Cells = Cells()
    exact: bool = True  # whether each cell is one value
    categories: dict[str, Count] = Field(default_factory=dict)  # those that are common enough to be told

    @property
    def std(self) -> float | None:
        return math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else None

    def described(self) -> dict[str, Any]:
        """Return the statistics as `umbel stats --json` gives them."""
        rows = self.count + self.missing
        found: dict[str, Any] = {"kind": self.kind, "count": self.count, "missing": self.missing}
        found["missing_share"] = self.missing / rows if rows else None
        found |= {"mean": self.mean, "std": self.std} if self.kind == "number" else {"mean": None, "std": None}
        if self.kind == "category":
            found |= {"categories": self.categories, "withheld": self.count - sum(self.categories.values())}
        if self.kind == "number" and self.cells.total:
            quantiles = dict(zip(QUANTILES, self.cells.quantiles(QUANTILES.values()), strict=True))
            counts, edges = np.histogram(self.cells.values, _BINS, weights=self.cells.counts)
            found |= {name: value for name, value in quantiles.items() if self.exact or name not in ("min", "max")}
            found |= {"exact": self.exact, "histogram": {"edges": edges.tolist(), "counts": counts.tolist()}}
        return found


class Description(Settings):
    """A site's first answer in a survey. Under secure aggregation its columns are outlines, and it shows its keys."""

    site: str = Field("", max_length=100)
    columns: list[Column] = Field(max_length=10_000)
    card: str = Field("", pattern=r"^([0-9a-f]{2}){0,400}$")
    roster: str = Field("", max_length=80)


def summarise(frame: Frame, *, least: int = 1, most: int | None = None) -> list[Column]:
    """Return each column's statistics, with no cell or category of under `least` rows, and at most `most` cells."""
    return [_column(str(name), column, least, most) for name, column in frame.items()]


def merged(sites: Iterable[Sequence[Column]]) -> list[Column]:
    """Return the statistics of all the sites' rows together. A site that lacks a column adds nothing to it."""
    alike = defaultdict(list)
    for columns in sites:
        for column in columns:
            alike[column_key(column.name)].append(column)
    return [_merged(parts) for parts in alike.values()]


def _column(name: str, column: Series, least: int, most: int | None) -> Column:
    present = column.dropna()
    if len(present) < least:  # its few cells count as missing, so that their number isn't told
        return Column(name=name, kind="unknown", missing=len(column))
    sizes: dict[str, Any] = {"name": name, "count": len(present), "missing": len(column) - len(present)}
    if is_numeric(column):
        numbers = present.to_numpy(np.float64)
        cells = Cells.of(numbers, least=least, most=most)
        exact = least == 1 and (most is None or present.nunique() <= most)
        mean = float(numbers.mean())
        squares = float(np.square(numbers - mean).sum()) if np.ptp(numbers) else 0.0
        return Column(**sizes, kind="number", mean=mean, squares=squares, cells=cells, exact=exact)
    counts = as_categories(present).value_counts()
    if len(counts) > MAX_CATEGORIES:
        return Column(**sizes, kind="text")
    told = {str(label): int(count) for label, count in sorted(counts.items()) if count >= least}
    return Column(**sizes, kind="category", categories=told)


def _merged(parts: Sequence[Column]) -> Column:
    count = sum(part.count for part in parts)
    sizes: dict[str, Any] = {"name": parts[0].name, "count": count, "missing": sum(part.missing for part in parts)}
    kinds = {part.kind for part in parts} - {"unknown"}
    if kinds == {"number"} and count:
        mean = math.fsum(part.mean * (part.count / count) for part in parts)
        squares = math.fsum(part.squares + part.count * (part.mean - mean) ** 2 for part in parts)
        cells = Cells.summed(part.cells for part in parts)
        exact = all(part.exact for part in parts)
        return Column(**sizes, kind="number", mean=mean, squares=squares, cells=cells, exact=exact)
    categories = sum((Counter(part.categories) for part in parts), Counter())
    if kinds == {"category"} and len(categories) <= MAX_CATEGORIES:
        return Column(**sizes, kind="category", categories=dict(sorted(categories.items())))
    return Column(**sizes, kind="unknown" if not count else "mixed" if "number" in kinds else "text")
