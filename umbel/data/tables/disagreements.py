"""Where sites' tables disagree in ways that would spoil a shared model."""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from umbel.data.tables.dialect import column_key
from umbel.data.tables.summary import Column, merged

_OTHER_UNIT = 2.0  # the least ratio of means. Pounds are 2.2 times kilograms.
_FAR_OFF = 10.0  # a ratio that is worth a look however wide the values spread
_NAMED = 5


class Disagreement(NamedTuple):
    """One finding, with the sites that it is about."""

    column: str
    kind: str  # missing column, empty column, type, spelling, unit, or no variance
    sites: list[str]
    detail: str

    def __str__(self) -> str:
        sites = ", ".join(self.sites[:_NAMED]) + f" and {len(self.sites) - _NAMED} more" * (len(self.sites) > _NAMED)
        return f"{self.column!r} at {sites}: {self.detail}."


def disagreements(sites: Mapping[str, Sequence[Column]]) -> list[Disagreement]:
    keyed = {site: {column_key(each.name): each for each in columns} for site, columns in sites.items()}
    found = []
    for whole in merged(sites.values()):
        key = column_key(whole.name)
        own = {site: columns[key] for site, columns in keyed.items() if key in columns}
        findings = [
            ("missing column", [site for site in sites if site not in own], "there is no such column"),
            *_of_contents(whole, own),
            *_spellings(whole, own),
            *_units(own),
        ]
        found += [Disagreement(whole.name, *finding) for finding in findings if finding[1]]
    return found


_Finding = tuple[str, list[str], str]


def _of_contents(whole: Column, own: Mapping[str, Column]) -> Iterator[_Finding]:
    empty = [site for site, each in own.items() if each.kind == "unknown"]
    yield "empty column", empty, "it has no values, or too few to tell of"
    if whole.kind == "mixed":
        texts = [site for site, each in own.items() if each.kind in ("category", "text", "identifier")]
        yield "type", texts, "it holds text, where other sites have numbers"
    told = {site: each for site, each in own.items() if each.kind == "number" and not each.hides_moments}
    constant = [site for site, each in told.items() if each.count > 4 and not each.squares]
    yield "no variance", constant, "it has one value only, and so no variance"


def _spellings(whole: Column, own: Mapping[str, Column]) -> Iterator[_Finding]:
    holders = {label: {site for site in own if label in own[site].categories} for label in whole.categories}
    commonest_first = sorted(whole.categories, key=lambda label: -whole.categories[label])
    for usual, other in itertools.combinations(commonest_first, 2):
        first, second = (re.sub(r"[\s_.]+|(?<=\w)-(?=\w)", "", label.casefold()) for label in (usual, other))
        alike = (
            first.startswith(second) or second.startswith(first) or difflib.get_close_matches(first, [second], 1, 0.8)
        )
        if first == second or (alike and not holders[usual] & holders[other]):
            yield "spelling", sorted(holders[other]), f"{other!r} may be another spelling of {usual!r}"
    told = {site: set(each.categories) for site, each in own.items() if len(each.categories) > 1}
    apart = [site for site in told if len(told) > 1 and all(holders.get(label) == {site} for label in told[site])]
    yield "spelling", apart, "none of its categories is spelt as at any other site"


def _units(own: Mapping[str, Column]) -> Iterator[_Finding]:
    """Yield each site whose values are several times the median site's, and hardly overlap with them."""
    varied = {site: each for site, each in own.items() if each.kind == "number" and each.squares and each.mean > 0}
    if len(varied) < 2:
        return
    usual = sorted(varied.values(), key=lambda each: each.mean)[len(varied) // 2]
    for site, each in varied.items():
        ratio = max(each.mean / usual.mean, usual.mean / each.mean)
        spread = (each.std or 0) + (usual.std or 0)
        if ratio >= _OTHER_UNIT and (abs(each.mean - usual.mean) > 1.5 * spread or ratio >= _FAR_OFF):
            yield "unit", [site], f"its mean is {each.mean:.4g} against {usual.mean:.4g}, so it may be in another unit"
