"""The names of a cohort's groups, variables and levels, on which the sites agree before they send any number."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from umbel.common.config.settings import Settings
from umbel.common.errors import UsageError
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Series, as_categories, is_numeric
from umbel.data.tables.preprocessing import Encoding
from umbel.data.tables.summary import MAX_CATEGORIES
from umbel.statistics.cohort.rows import MOST_GROUPS, CohortRows, Design
from umbel.statistics.cohort.survival import round_up

Label = Annotated[str, Field(max_length=1000)]
Kind = Literal["number", "binary", "category", "empty"]


class Variable(Settings):
    """One column of the baseline table.

    Attributes:
        kind: A `binary` column has only zeros and ones, and an `empty` one has no filled cell.
        levels: The labels that are counted by name.
        centre: What is subtracted from a number before it is squared, so that a large mean costs no precision.
        withheld: Why the column is not summed, if it isn't.
    """

    name: Label
    kind: Kind
    levels: tuple[Label, ...] = Field((), max_length=MAX_CATEGORIES)
    centre: float = 0.0
    withheld: str = Field("", max_length=2000)


class Outline(Settings):
    """What one site can tell of its cohort, or what all the sites are then asked for.

    Attributes:
        horizon: A round number that is over nearly all the times of a study of survival.
        tells_complete: Whether the complete rows may be counted.
        least: The fewest patients that a count in the result may rest on.
    """

    groups: tuple[Label, ...] = Field((), max_length=1000)
    variables: tuple[Variable, ...] = Field((), max_length=10_000)
    horizon: float = Field(1.0, gt=0)
    tells_complete: bool = True
    least: int = Field(1, ge=1)

    @property
    def summed(self) -> list[Variable]:
        return [each for each in self.variables if not each.withheld]


def outline_of(rows: CohortRows, design: Design) -> Outline:
    """Return the outline of these rows, with nothing withheld."""
    groups = rows.group_names()
    if len(groups) > MOST_GROUPS and not design.by_site:
        raise UsageError(
            f"task.by: {design.by!r} has {len(groups)} different values, and a table has at most {MOST_GROUPS} groups. "
            "Choose a column of categories.",
            code="too-many-groups",
        )
    variables = [_variable(str(name), column[rows.used]) for name, column in rows.frame.items()]
    horizon = 1.0 if rows.times is None else round_up(rows.times[rows.used].max(initial=0))
    return Outline(groups=tuple(groups), variables=tuple(filter(None, variables)), horizon=horizon)


def combined(outlines: Mapping[str, Outline], design: Design) -> Outline:
    """Return what to ask all the sites for, from each site's own outline.

    A variable that one site withholds is withheld altogether. A site withholds a count just when it is low, so the
    other sites' percentage would be biased.
    """
    alike: dict[str, dict[str, Variable]] = defaultdict(dict)
    for site, outline in outlines.items():
        for variable in outline.variables:
            alike[column_key(variable.name)][site] = variable
    groups = (name for each in outlines.values() for name in each.groups)
    return Outline(
        groups=_ordered(groups, design.encodings.get(column_key(design.by or ""))),
        variables=tuple(_combined_variable(own, design.encodings.get(key)) for key, own in alike.items()),
        horizon=max(each.horizon for each in outlines.values()),
        tells_complete=all(each.tells_complete for each in outlines.values()),
        least=max(each.least for each in outlines.values()),
    )


def _variable(name: str, column: Series) -> Variable | None:
    """Return how a column is summed, or None if it is free text."""
    filled = column.dropna()
    if not len(filled):
        return Variable(name=name, kind="empty")
    if is_numeric(column):
        return Variable(name=name, kind="binary" if np.isin(filled, (0, 1)).all() else "number")
    levels = sorted(set(as_categories(filled.drop_duplicates())))
    return Variable(name=name, kind="category", levels=tuple(levels)) if len(levels) <= MAX_CATEGORIES else None


def _combined_variable(by_site: Mapping[str, Variable], encoding: Encoding | None) -> Variable:
    name = next(iter(by_site.values())).name
    kinds = {each.kind for each in by_site.values()} - {"empty"}
    kind: Kind = "category" if "category" in kinds else "binary" if kinds == {"binary"} else "number"
    levels = _ordered((level for each in by_site.values() for level in each.levels), encoding)
    if sites := [site for site, each in by_site.items() if each.withheld]:
        return Variable(name=name, kind=kind, withheld=f"it would describe a few patients at {', '.join(sites)}"[:2000])
    if kind == "category" and len(kinds) > 1:
        return Variable(name=name, kind=kind, withheld="it holds numbers at some sites and text at others")
    if len(levels) > MAX_CATEGORIES:
        return Variable(name=name, kind=kind, withheld=f"it has over {MAX_CATEGORIES} different texts")
    return Variable(name=name, kind=kind, levels=levels, centre=encoding.mean if encoding and kind == "number" else 0)


def _ordered(labels: Iterable[str], encoding: Encoding | None) -> tuple[str, ...]:
    """Return the distinct labels, first those of the column's shared categories in their order, and then the rest."""
    found = set(labels)
    listed: Sequence[str] = (encoding.categories or ()) if encoding else ()
    rest = sorted(found.difference(listed), key=lambda label: (len(label) if label.isdigit() else np.inf, label))
    return (*(label for label in listed if label in found), *rest)
