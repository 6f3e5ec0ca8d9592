"""What a task provides so that its cohort can be described."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from umbel.data.tables.frames import Frame, Series
from umbel.data.tables.preprocessing import Encoding

MOST_GROUPS = 20  # of a column. A table by site may have more.

Mask = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class Design:
    """What a study's settings say about its cohort. The server knows this without any data.

    Attributes:
        by: The column whose values are the groups.
        by_site: Whether that is the column that names the site.
        is_requested: Whether the user has set `by`, or the study is of survival, so that `umbel stats` shows it.
        classes: The column with the outcome's classes, in a study that has classes.
        time: The column with the times, in a study of survival.
        event: The column that says whether the event happened, in a study of survival.
        event_value: The value that marks an event there.
        time_grid: The times at which the user wants the curves.
        encodings: The columns' known means and orders of categories, by their normalised names.
    """

    by: str | None
    by_site: bool
    is_requested: bool
    classes: str | None
    time: str | None
    event: str | None
    event_value: str
    time_grid: Sequence[float] | None
    encodings: Mapping[str, Encoding]


@dataclass(frozen=True, kw_only=True)
class CohortRows:
    """All the rows of a table, with those that the study leaves out. Each attribute has an entry for each row.

    Attributes:
        frame: The columns of the baseline table.
        used: Whether the study uses the row.
        complete: Whether all the row's inputs are filled.
        patients: A number for the row's patient.
        ids: An id that follows from the row's content.
        sites: The row's site, if the table names it.
        groups: The row's group, which may be missing, or None in a study without groups.
        times: The time to the event or to censoring, in a study of survival.
        events: Whether the event happened.
    """

    frame: Frame
    used: Mask
    complete: Mask
    patients: NDArray[np.int64]
    ids: NDArray[np.uint64] | None
    sites: NDArray[Any] | None
    groups: Series | None
    times: NDArray[np.float64] | None
    events: Mask | None

    def take(self, chosen: Mask) -> Self:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return replace(self, **{name: value[chosen] for name, value in values.items() if value is not None})

    def group_names(self) -> list[str]:
        return [] if self.groups is None else sorted(self.groups[self.used].dropna().unique())

    def group_codes(self, names: Sequence[str]) -> NDArray[np.int64]:
        """Return each row's place in `names`. A row without a group has the place after the last."""
        if self.groups is None:
            return np.zeros(len(self.frame), np.int64)
        return codes_of(self.groups, names)


@runtime_checkable
class HasCohort(Protocol):
    """A task whose cohort can be described."""

    def cohort_design(self) -> Design: ...

    def cohort_rows(self) -> CohortRows: ...

    def used_rows(self) -> Mask: ...


def codes_of(labels: Series, names: Sequence[str]) -> NDArray[np.int64]:
    """Return each label's place in `names`. A label that is missing or is not listed has the place after the last."""
    places = {name: place for place, name in enumerate(names)}
    codes, distinct = labels.factorize()
    return np.array([*(places.get(label, len(names)) for label in distinct), len(names)], np.int64)[codes]
