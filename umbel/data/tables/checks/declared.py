"""Holding a table to what the study has declared of its columns: their categories, limits and event codes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.common.findings import Finding
from umbel.data.folders import some
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, Series, as_categories, is_numeric, pandas
from umbel.data.tables.summary import Column
from umbel.data.tables.values.words import event_last

_BOOLEANS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


@dataclass(frozen=True, kw_only=True)
class Declared:
    """What a study says about its columns. Every column is named by its `column_key`.

    Attributes:
        categories: The values that a column may have, in the user's order.
        limits: A numeric column's least and greatest possible value.
        classes: The outcomes that are classes, such as a diagnosis or whether an event happened.
        numbers: The outcomes that are measurements or durations.
        event: The column that says whether a survival study's event happened.
        event_value: What stands for an event in that column, if that is not 1, true or yes.
    """

    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    classes: Collection[str] = ()
    numbers: Collection[str] = ()
    event: str = ""
    event_value: str | None = None

    def categories_of(self, column: Column) -> Sequence[str] | None:
        """Return a column's declared categories, or an outcome's classes with the event last, or else None."""
        key = column_key(column.name)
        if key not in self.categories and key in self.classes and column.kind == "category":
            return event_last(column.categories)
        return self.categories.get(key)

    def violations(self, frame: Frame, patients: NDArray[Any] | None = None) -> Iterator[Finding]:
        """Yield a finding for each of a table's columns that has a value which the study rules out.

        `patients` has each row's patient, or is None if each row is another patient.
        """
        owners = np.arange(len(frame)) if patients is None else patients
        for title in frame.columns:
            name = str(title)
            key = column_key(name)
            if key in self.categories:
                code = "unknown-class" if key in self.classes else "unknown-category"
                code = "unknown-event-code" if key == self.event else code
                yield from unlisted(code, name, frame[title], self.categories[key], owners)
            if key in self.limits:
                yield from _outside(name, frame[title], *self.limits[key], owners)
            if key == self.event and frame[title].notna().any():
                sizes = pandas().Series(owners).groupby(as_categories(frame[title]).array).nunique()
                yield from self.event_findings(name, list(sizes.index), patients=int(sizes.min()))

    def event_findings(self, name: str, labels: Collection[str], patients: int | None = None) -> Iterator[Finding]:
        """Yield a finding unless the event column's `labels` are the event's and, at most, one for censoring."""
        codes = set(map(event_code, labels))
        event = event_code(self.event_value or "1")
        if self.event_value is None:
            is_clear = codes <= {"0", "1"}
        elif self.event in self.categories:
            is_clear = event in map(event_code, self.categories[self.event])
        else:
            is_clear = len(codes - {event}) <= 1
        if not is_clear:
            detail = f"it has {_listed(labels)}, and an event is {self.event_value or '1'!r}"
            yield finding("unknown-event-code", name, detail, patients=patients)


def event_code(label: str) -> str:
    """Return the normal form of a code in the event column, in which 1, TRUE and yes are the same."""
    return _BOOLEANS.get(label.lower(), label.lower())


def unlisted(code: str, name: str, column: Series, listed: Sequence[str], patients: NDArray[Any]) -> Iterator[Finding]:
    """Yield a finding of the kind `code` if a column has a value that is not `listed`."""
    labels = as_categories(column)
    rows = (labels.notna() & ~labels.isin(listed)).to_numpy(bool)
    if len(strange := labels[rows]):
        detail = (
            f"{len(strange)} cell(s) have {_listed(strange.unique())}, the first in row {strange.index[0]}, "
            f"and the study has {_listed(listed)}"
        )
        yield finding(code, name, detail, patients=len(np.unique(patients[rows])))


def _outside(name: str, column: Series, low: float, high: float, patients: NDArray[Any]) -> Iterator[Finding]:
    # A column that is read as categories, such as a class outcome, is held to its limits too.
    parsed = column if is_numeric(column) else pandas().to_numeric(column, errors="coerce")
    numbers = parsed.to_numpy(np.float64, na_value=np.nan)
    rows = column.notna().to_numpy() & ~((low <= numbers) & (numbers <= high))
    if len(strange := column[rows]):
        detail = (
            f"{len(strange)} cell(s) are not within {low:g} to {high:g}, "
            f"such as {_listed(as_categories(strange[:1]))} in row {strange.index[0]}"
        )
        yield finding("outside-limits", name, detail, patients=len(np.unique(patients[rows])))


def _listed(labels: Collection[str]) -> str:
    return some([repr(label[:40]) for label in labels])
