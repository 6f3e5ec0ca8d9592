"""Finding the differences between sites' tables that would spoil a shared model, such as another unit or spelling."""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from umbel.data.folders import some
from umbel.data.tables.dialect import column_key
from umbel.data.tables.summary import Column, merged

_OTHER_UNIT = 2.0  # the smallest ratio of two means that suggests another unit. Pounds are 2.2 times kilograms.
_FAR_OFF = 10.0  # a ratio of means that is reported however widely the values spread


class Disagreement(NamedTuple):
    """One way in which a column at some `sites` differs from the same column at the other sites."""

    column: str
    kind: str  # missing column, empty column, type, spelling, unit, or no variance
    sites: list[str]
    detail: str

    def __str__(self) -> str:
        return f"{self.column!r} at {some(self.sites)}: {self.detail}."


def disagreements(sites: Mapping[str, Sequence[Column]]) -> list[Disagreement]:
    """Compare the sites' column statistics, which are given by site name, and return each difference that matters."""
    keyed = {site: {column_key(each.name): each for each in columns} for site, columns in sites.items()}
    found = []
    for pooled in merged(sites.values()):
        key = column_key(pooled.name)
        by_site = {site: columns[key] for site, columns in keyed.items() if key in columns}
        findings = [
            ("missing column", [site for site in sites if site not in by_site], "there is no such column"),
            *_content_findings(pooled, by_site),
            *_spelling_findings(pooled, by_site),
            *_unit_findings(by_site),
        ]
        found += [Disagreement(pooled.name, *finding) for finding in findings if finding[1]]
    return found


_Finding = tuple[str, list[str], str]  # a `Disagreement`'s kind, sites and detail. One with no sites is dropped.


def _content_findings(pooled: Column, by_site: Mapping[str, Column]) -> Iterator[_Finding]:
    empty = [site for site, each in by_site.items() if each.kind == "unknown"]
    yield "empty column", empty, "it has no values, or too few to tell of"
    if pooled.kind == "mixed":
        texts = [site for site, each in by_site.items() if each.kind in ("category", "text", "identifier")]
        yield "type", texts, "it holds text, where other sites have numbers"
    reported = {site: each for site, each in by_site.items() if each.kind == "number" and not each.hides_moments}
    constant = [site for site, each in reported.items() if each.count > 4 and not each.squares]
    yield "no variance", constant, "it has one value only, and so no variance"


def _spelling_findings(pooled: Column, by_site: Mapping[str, Column]) -> Iterator[_Finding]:
    holders = {label: {site for site in by_site if label in by_site[site].categories} for label in pooled.categories}
    commonest_first = sorted(pooled.categories, key=lambda label: -pooled.categories[label])
    for usual, other in itertools.combinations(commonest_first, 2):
        first, second = (re.sub(r"[\s_.]+|(?<=\w)-(?=\w)", "", label.casefold()) for label in (usual, other))
        alike = (
            first.startswith(second) or second.startswith(first) or difflib.get_close_matches(first, [second], 1, 0.8)
        )
        if first == second or (alike and not holders[usual] & holders[other]):
            yield "spelling", sorted(holders[other]), f"{other!r} may be another spelling of {usual!r}"
    reported = {site: set(each.categories) for site, each in by_site.items() if len(each.categories) > 1}
    apart = [
        site for site in reported if len(reported) > 1 and all(holders.get(label) == {site} for label in reported[site])
    ]
    yield "spelling", apart, "none of its categories is spelt as at any other site"


def _unit_findings(by_site: Mapping[str, Column]) -> Iterator[_Finding]:
    """Yield a finding for each site whose mean is so far from the median site's that its unit may be another."""
    varied = {site: each for site, each in by_site.items() if each.kind == "number" and each.squares and each.mean > 0}
    if len(varied) < 2:
        return
    usual = sorted(varied.values(), key=lambda each: each.mean)[len(varied) // 2]
    for site, each in varied.items():
        ratio = max(each.mean / usual.mean, usual.mean / each.mean)
        spread = (each.std or 0) + (usual.std or 0)
        if ratio >= _OTHER_UNIT and (abs(each.mean - usual.mean) > 1.5 * spread or ratio >= _FAR_OFF):
            yield "unit", [site], f"its mean is {each.mean:.4g} against {usual.mean:.4g}, so it may be in another unit"
