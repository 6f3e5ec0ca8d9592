"""The differences between sites' tables that `umbel stats` lists, whether or not they stop a run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from umbel.common.findings import Finding
from umbel.data.folders import some
from umbel.data.tables.dialect import column_key
from umbel.data.tables.summary import Column

_KIND_OF_CODE = {
    "missing-column": "missing column",
    "other-spelling": "spelling",
    "other-coding": "spelling",
    "other-unit": "unit",
}


class Disagreement(NamedTuple):
    """One way in which a column at some `sites` differs from the same column at the other sites."""

    column: str
    kind: str  # missing column, empty column, type, spelling, unit, or no variance
    sites: list[str]
    detail: str

    def __str__(self) -> str:
        return f"{self.column!r} at {some(self.sites)}: {self.detail}."

    @property
    def is_a_finding(self) -> bool:
        return self.kind in _KIND_OF_CODE.values()


def disagreements(
    overall: Sequence[Column], sites: Mapping[str, Sequence[Column]], findings: Iterable[Finding]
) -> list[Disagreement]:
    """Return the `findings` that are differences between sites, and those that each site's statistics show."""
    found = [
        Disagreement(each.column, _KIND_OF_CODE[each.code], list(each.sites), each.found.removesuffix("."))
        for each in findings
        if each.code in _KIND_OF_CODE and each.sites
    ]
    keyed = {site: {column_key(each.name): each for each in columns} for site, columns in sites.items()}
    for pooled in overall:
        key = column_key(pooled.name)
        own = {site: columns[key] for site, columns in keyed.items() if key in columns}
        empty = [site for site, each in own.items() if each.kind == "unknown"]
        texts = [
            site for site, each in own.items() if pooled.kind == "mixed" and each.kind not in ("number", "unknown")
        ]
        reported = {site: each for site, each in own.items() if each.kind == "number" and not each.hides_moments}
        constant = [site for site, each in reported.items() if each.count > 4 and not each.squares]
        differences = [
            Disagreement(pooled.name, "empty column", empty, "it has no values, or too few to tell of"),
            Disagreement(pooled.name, "type", texts, "it holds text, where other sites have numbers"),
            Disagreement(pooled.name, "no variance", constant, "it has one value only, and so no variance"),
        ]
        found += [each for each in differences if each.sites]
    return found
