"""Running the checks of a table for a task: on its own rows, between its sites, and against a trained model."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from umbel.common.findings import Finding
from umbel.data.tables.checks.declared import unlisted
from umbel.data.tables.checks.grid import Grid
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.checks.labels import at_sites, label_findings
from umbel.data.tables.checks.missing_codes import missing_codes
from umbel.data.tables.checks.rows import row_findings
from umbel.data.tables.checks.units import unit_findings
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame
from umbel.data.tables.profiles import profile_of, summed
from umbel.data.tables.summary import Column, merged, summarise_briefly
from umbel.tasks.base import Data
from umbel.tasks.splits.labels import as_array
from umbel.tasks.splits.partition import Indices
from umbel.tasks.tables.task import TableTask

_LABELS = "(labels)"  # the name under which `Data.labels` is checked as an outcome
# One fault can raise several findings. Of a column's findings, only those in the first of these groups are shown.
# Any other code, such as the reader's, belongs to the first group.
_CAUSES_BEFORE_SYMPTOMS = (
    (),
    ("identifier", "too-many-categories"),
    ("outcome-leak",),
    ("other-unit", "other-coding", "other-spelling", "unseen-category", "blank-for-no"),
)
_TRAINING_WEIGHT = 100  # how many times a model's statistics outweigh those of a table that it is applied to


def used_columns(task: TableTask, names: Iterable[str]) -> list[str]:
    """Return those of a table's columns that the run reads values from. Under `public` the others are left out."""
    if task.needs_statistics:
        return list(names)
    known = {*task.column_encodings, *map(column_key, task.non_input_columns())}
    return [name for name in names if column_key(name) in known]


def own_findings(task: TableTask, data: Data, sites: Mapping[str, Indices]) -> list[Finding]:
    """Return the findings that a table raises by itself, in the rows of the `sites`."""
    used = set(used_columns(task, map(str, data.examples.columns)))
    rows = np.sort(np.concatenate(list(sites.values())))
    frame = data.examples.iloc[rows, [place for place, name in enumerate(data.examples.columns) if str(name) in used]]
    patients = None if data.providers is None else as_array(data.providers)[rows]
    declared = task.declared()
    present = set(map(column_key, used))
    inputs = present - set(map(column_key, task.non_input_columns()))
    found = [*task.reading_findings(), *_absent_columns(task, frame), *declared.violations(frame, patients)]
    for name in task.limits or ():
        if column_key(name) not in present and task.reads_column(name):
            found.append(finding("unknown-column", name, "it is in task.limits"))
    if data.labels is not None and not task.outcome_columns() and as_array(data.labels).ndim == 1:
        frame = frame.assign(**{_LABELS: as_array(data.labels)[rows]})
        declared = replace(declared, classes=[_LABELS], numbers=[_LABELS])
    # Columns that a public study leaves out still tell rows apart, and so keep honest rows from looking doubled.
    others = data.examples.iloc[
        rows, [place for place, name in enumerate(data.examples.columns) if str(name) not in used]
    ]
    if others.shape[1]:
        frame = frame.reset_index(drop=True).join(others.reset_index(drop=True))
    own_rows = {site: rows.searchsorted(np.sort(each)) for site, each in sites.items()}
    return found + row_findings(Grid.of(frame, patients), declared, inputs, own_rows, is_real=bool(task._folds))


def comparison_findings(task: TableTask, sites: Mapping[str, Sequence[Column]]) -> list[Finding]:
    """Return the findings that the sites' exact statistics raise, as real sites and their server would together."""
    overall = merged(sites.values())
    used = set(used_columns(task, (each.name for each in overall)))
    overall = [each for each in overall if each.name in used]
    totals = {column_key(each.name): each.profile for each in overall}
    by_site = {site: list(unit_findings(own, totals)) for site, own in sites.items() if len(sites) > 1}
    return [*by_column(by_site), *label_findings(overall, sites, task.declared())]


def by_column(sites: Mapping[str, Iterable[Finding]]) -> list[Finding]:
    """Join the findings that several sites have raised for the same column and reason into one that names them all."""
    alike: dict[str, dict[str, Finding]] = {}
    for site, own in sites.items():
        for each in own:
            alike.setdefault(each.key, {})[site] = each
    return [at_sites(own[min(own)], own) for own in alike.values()]


def distinct(findings: Iterable[Finding], accepted: Collection[str] = ()) -> list[Finding]:
    """Return one finding for each code and column, less those that another explains. The gravest come first.

    A finding that is `accepted` explains no other.
    """
    groups = {code: group for group, codes in enumerate(_CAUSES_BEFORE_SYMPTOMS) for code in codes}
    findings = sorted(findings, key=lambda each: (not each.stops, each.acceptable))
    first: dict[str, int] = {}
    for each in findings:
        if each.stops and not each.is_accepted(accepted):
            key = column_key(each.column)
            first[key] = min(groups.get(each.code, 0), first.get(key, len(_CAUSES_BEFORE_SYMPTOMS)))
    kept: dict[object, Finding] = {}
    for each in findings:
        if groups.get(each.code, 0) <= first.get(column_key(each.column), len(_CAUSES_BEFORE_SYMPTOMS)):
            kept.setdefault(each.key if each.stops and each.column else each, each)
    return list(kept.values())


def unfit_findings(task: TableTask, frame: Frame) -> Iterator[Finding]:
    """Yield a finding for each input that a table lacks, or in which it has a category that the model doesn't know."""
    yield from _absent_columns(task, frame)
    declared = task.declared().categories
    inputs = {column_key(each.name): each.categories for each in task.preprocessing.encodings}
    for title in frame.columns:
        key = column_key(str(title))
        if (categories := inputs.get(key)) and key not in declared:
            yield from unlisted("unseen-category", str(title), frame[title], categories, np.arange(len(frame)))


def foreign_findings(task: TableTask, frame: Frame) -> list[Finding]:
    """Return the findings of a table that a trained model is applied to, which may come from anywhere."""
    found = [*task.declared().violations(frame), *unfit_findings(task, frame)]
    if not len(frame):
        return found
    numbers = {column_key(each.name): each for each in task.preprocessing.encodings if each.categories is None}
    grid = Grid.of(frame)
    found += missing_codes(grid, np.array([column_key(name) in numbers for name in grid.names], bool))
    if not task.public:  # public ranges say too little of where the values lie
        own = [each for each in summarise_briefly(frame) if each.profile.weight and column_key(each.name) in numbers]
        totals = {}
        for column in own:
            trained = numbers[column_key(column.name)]
            count = _TRAINING_WEIGHT * column.count
            profile = profile_of(count, trained.mean, trained.scale**2 * (count - 1), None)
            totals[column_key(column.name)] = summed([profile, column.profile])
        found += unit_findings([each for each in own if not each.profile.coded or each.mean > 2], totals)
    return distinct(found, task.accept or ())


def _absent_columns(task: TableTask, frame: Frame) -> Iterator[Finding]:
    if not task.needs_statistics:
        present = {column_key(str(name)) for name in frame.columns}
        for each in task.preprocessing.encodings:
            if column_key(each.name) not in present and task.reads_column(each.name):
                yield finding("missing-column", each.name)
