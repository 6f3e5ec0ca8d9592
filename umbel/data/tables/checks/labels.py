"""Comparing the kinds and the category labels of the sites' columns, which the server sees even under masks."""

import difflib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from umbel.common.findings import Finding
from umbel.data.folders import some
from umbel.data.tables.checks.declared import Declared, event_code
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.dialect import column_key
from umbel.data.tables.summary import MAX_CATEGORIES, Column

_COMMON = 5  # rows with a label, below which chance decides which sites have it
_MOST_COMPARED = 8  # labels on each side, so that the time doesn't grow with the square of the categories
_FEW_LEVELS = 6
_GRADE = re.compile(r"\d+|\b[ivx]+[abc]?\b|\b\w$|[-+<>]$|^[<>]")  # what tells "stage II" from "stage III"
# The words that a table kept by hand often shortens in some of its rows. Any other initial may be a grade.
_SHORTENED = re.compile(r"male|female|mannlich|weiblich|yes|no|ja|nein|oui|non|left|right|positive?|negative?")


def label_findings(
    overall: Sequence[Column], sites: Mapping[str, Sequence[Column]], declared: Declared
) -> Iterator[Finding]:
    """Yield the findings that follow from the `overall` statistics and from the labels that each site has named."""
    keyed = {site: {column_key(each.name): each for each in own} for site, own in sites.items() if own}
    for column in overall:
        name = column.name
        key = column_key(name)
        if lacking := [site for site, own in keyed.items() if key not in own]:
            yield at_sites(finding("missing-column", name), lacking)
        if column.kind == "identifier":
            yield finding("identifier", name)
        elif column.kind == "text" and key not in declared.categories:
            yield finding("too-many-categories", name, f"there are over {MAX_CATEGORIES}")
        elif column.kind == "mixed":
            yield finding("numbers-and-text", name)
        elif column.kind == "category":
            labels = {site: own[key].categories.keys() for site, own in keyed.items() if key in own}
            if key == declared.event:
                yield from _event_findings(column, declared)
                if key not in declared.categories:
                    continue
            # A declaration settles spellings. It can't say which site means what by a number.
            if key not in declared.categories or all(label.isdigit() for label in column.categories):
                yield from itertools.islice(_spelling_findings(column, labels), 1)


def at_sites(found: Finding, sites: Collection[str]) -> Finding:
    return replace(found, where=some(sorted(sites)), sites=tuple(sorted(sites)))


def _event_findings(column: Column, declared: Declared) -> Iterator[Finding]:
    yield from declared.event_findings(column.name, column.categories)
    has_event = event_code(declared.event_value or "1") in map(event_code, column.categories)
    if not has_event and sum(column.categories.values()) == column.count:  # no site has withheld a label
        yield finding("unknown-event-code", column.name, f"no row has the event {declared.event_value or '1'!r}")


def _spelling_findings(column: Column, sites: Mapping[str, Collection[str]]) -> Iterator[Finding]:
    counts = column.categories
    commonest = sorted(counts, key=lambda label: -counts[label])
    usual: dict[str, str] = {}
    pairs = {}  # each pair of spellings, by its rarer one
    better = {}  # the usual spelling for each rarer one
    for label in commonest:
        if (first := usual.setdefault(_plain(label), label)) != label:
            pairs[label] = f"{label!r} and {first!r}"
            better[label] = first
    for word in filter(_SHORTENED.fullmatch, usual):
        if short := next((usual[word[:size]] for size in (1, 3) if size < len(word) and word[:size] in usual), None):
            rarer, commoner = sorted((short, usual[word]), key=counts.__getitem__)
            pairs[rarer] = f"{short!r} and {usual[word]!r}"
            better[rarer] = commoner
    if pairs:
        holders = [site for site, own in sites.items() if any(label in own for label in pairs)]
        detail = "; ".join([*pairs.values()][:_MOST_COMPARED])
        spellings = tuple((old, better.get(new, new)) for old, new in better.items())
        yield at_sites(finding("other-spelling", column.name, detail, spellings=spellings), holders)
    groups: dict[frozenset[str], list[str]] = {}  # sites with the same labels may share a fault, so they count as one
    for site, own in sites.items():
        if own:
            groups.setdefault(frozenset(own), []).append(site)
    holders_of = Counter(label for own in groups for label in own)
    for own, names in sorted(groups.items(), key=lambda group: (len(group[1]), sum(counts[each] for each in group[0]))):
        only_here = [label for label in commonest if label in own and holders_of[label] == 1]
        lacked = [label for label in commonest if label not in own]
        if not (only_here and lacked):
            continue
        for label, other in itertools.product(only_here[:_MOST_COMPARED], lacked[:_MOST_COMPARED]):
            if counts[other] >= _COMMON and _are_alike(label, other):
                detail = f"{label!r} here, and {other!r}"
                yield at_sites(finding("other-spelling", column.name, detail, spellings=((label, other),)), names)
        is_disjoint = len(only_here) == len(own) > 1
        is_swap = len(only_here) == len(lacked) and 1 < len(own) <= _FEW_LEVELS
        least = _COMMON if is_disjoint else 2 * _COMMON
        if (is_disjoint or is_swap) and min(counts[only_here[0]], counts[lacked[0]]) >= least:
            detail = f"it has {some(list(map(repr, only_here)))} here, and {some(list(map(repr, lacked)))} elsewhere"
            spellings = tuple((label, "") for label in only_here)
            yield at_sites(finding("other-coding", column.name, detail, spellings=spellings), names)


def _plain(label: str) -> str:
    """Return a label without its case, accents and spacing. A genotype such as "Aa" keeps its case."""
    if len(label) == 2 and label[0].lower() == label[1].lower():
        return label
    letters = "".join(each for each in unicodedata.normalize("NFKD", label) if not unicodedata.combining(each))
    return re.sub(r"[\s_]+|(?<=[a-z])[-.](?=[a-z])|\.$", "", letters.casefold())


def _are_alike(first: str, second: str) -> bool:
    """Return whether one label seems to be a misspelling or an abbreviation of the other, and not another grade."""
    short, long = sorted((first.casefold(), second.casefold()), key=len)
    if len(short) == 1:
        return short.isalpha() and len(long) > 3 and long.startswith(short)
    if _GRADE.findall(short) != _GRADE.findall(long) or short[0] != long[0]:
        return False
    return (long.startswith(short) and " " not in long) or difflib.SequenceMatcher(None, short, long).ratio() >= 0.88
