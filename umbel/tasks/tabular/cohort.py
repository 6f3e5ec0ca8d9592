"""A tabular study's cohort: which column makes its groups, and its rows in the form that the description needs."""

import itertools
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import AfterValidator, Field, PositiveFloat

from umbel.common.errors import UsageError
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Series, as_categories, find_column, pandas
from umbel.data.tables.identifiers import identifier_error
from umbel.data.tables.preprocessing import Encoding
from umbel.statistics.cohort.rows import MOST_GROUPS, CohortRows, Design
from umbel.tasks.tabular.outcomes.survival import Survival
from umbel.tasks.tabular.rows import Rows

if TYPE_CHECKING:
    from umbel.tasks.tabular.keys import TableKeys
    from umbel.tasks.tabular.study import TableStudy


def _ascending(times: tuple[float, ...]) -> tuple[float, ...]:
    if any(later <= earlier for earlier, later in itertools.pairwise(times)):
        raise ValueError("list the times in ascending order, and each once")
    return times


TimeGrid = Annotated[tuple[PositiveFloat, ...], Field(min_length=1, max_length=1000), AfterValidator(_ascending)]


def is_by_site(study: "TableKeys") -> bool:
    return bool(study.by and study.site_column and column_key(study.by) == column_key(study.site_column))


def design_of(study: "TableStudy") -> Design:
    """Return what the study's settings say about its cohort. This reads no data."""
    encodings = dict(study.column_encodings) if study.statistics else {}
    listed = dict(study.categories)
    classes = study.target if study.kind == "classification" else None
    if classes and study.classes:
        listed[classes] = study.classes
    encodings |= {column_key(name): Encoding(name=name, categories=labels) for name, labels in listed.items()}
    known = encodings.get(column_key(classes or ""))
    has_many_classes = known is not None and known.width > MOST_GROUPS
    return Design(
        by=study.by or (None if has_many_classes else classes),
        by_site=is_by_site(study),
        is_requested=bool(study.by or (study.time and study.event)),
        classes=classes,
        time=study.time if study.event else None,
        event=study.event if study.time else None,
        event_value=study.event_value or "1",
        time_grid=study.time_grid,
        encodings=encodings,
    )


def rows_of(study: "TableStudy", rows: Rows) -> CohortRows:
    """Return the study's cohort, from all the `rows` of its table."""
    design = design_of(study)
    frame = rows.frame.reset_index(drop=True)
    keys = {name: column_key(name) for name in frame.columns}
    others = set(map(column_key, study.non_input_columns()))
    complete = frame[[name for name, key in keys.items() if key not in others]].notna().all(axis=1).to_numpy()
    used = study.used_rows()
    identifiers = study.identifier_columns(rows.data(rows.frame))
    groups = _groups(design, rows, identifiers)
    times = events = None
    if design.time:
        columns = [
            rows.frame[name]
            for key in (study.time, study.event)
            for name in keys
            if keys[name] == column_key(key or "")
        ]
        targets = np.zeros((len(frame), 2))
        targets[used] = Survival(study.event_value).targets([column[used] for column in columns]).numpy()
        times, events = targets[:, 0], targets[:, 1] > 0
        frame[columns[1].name] = events.astype(float)
    # The mean of censored times means nothing, so the curves take the place of that row.
    hidden = {column_key(name) for name in (*identifiers, design.by, design.time) if name}
    return CohortRows(
        frame=frame[[name for name, key in keys.items() if key not in hidden]],
        used=used,
        complete=complete,
        patients=np.arange(len(frame)) if rows.providers is None else pandas().factorize(rows.providers)[0],
        ids=rows.ids,
        sites=rows.sites,
        groups=groups,
        times=times,
        events=events,
    )


def _groups(design: Design, rows: Rows, identifiers: set[str]) -> Series | None:
    """Return each row's group. A real site's rows don't name their site, so a table by site gets none here."""
    if design.by is None:
        return None
    if design.by_site:
        return None if rows.sites is None else pandas().Series(rows.sites)
    if (column := find_column(rows.frame, design.by)) is None:
        raise UsageError(f"task.by: {design.by!r} names the patient. Choose a column of categories.", code="bad-groups")
    if column.name in identifiers:
        raise identifier_error(design.by)
    return as_categories(column).reset_index(drop=True)
