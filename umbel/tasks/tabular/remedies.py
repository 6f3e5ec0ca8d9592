"""Putting a finding's remedy in terms of a simulated study's own keys, with the lines to paste.

What the data can't tell, such as the meaning of a code, is a word in capitals. TOML refuses it until it is filled in.
"""

import shlex
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import tomli_w

from umbel.common.findings import Finding
from umbel.data.folders import some
from umbel.data.tables.checks.conversions import usual_conversion
from umbel.data.tables.dialect import column_key
from umbel.data.tables.summary import Column

Sites = Mapping[str, Mapping[str, Column]]  # the columns in which each site has values, by their keys
Advice = tuple[str, dict[str, str]]  # a remedy, and the TOML of each site's entry for the column

_SAME_UNIT = 1.3  # two sites whose means differ by a smaller factor have the same unit


def with_outcome_remedy(found: Finding, outcomes: Collection[str], kind: str) -> Finding:
    """Return a finding that doesn't advise to ignore the outcome, without which there is no study."""
    if found.setting != "ignore" or column_key(found.column) not in map(column_key, outcomes):
        return found
    if kind != "classification" or found.code not in ("identifier", "too-many-categories"):
        return replace(found, setting="", remedy="It is the outcome, so check its name, and its cells in the table.")
    return replace(
        found,
        setting="",
        found=f"The target {found.column!r} has too many different values to be classes.",
        remedy='If it is a measurement, add this under [task]. A count takes "count".',
        lines=('kind = "regression"',),
    )


def with_site_offers(found: Finding, sites: Mapping[str, Sequence[Column]], files: Mapping[str, str]) -> Finding:
    """Return a finding about some sites with the lines of `task.site_offers` that settle it.

    `files` has the name of each site's own file. A site without one can't be converted, so its finding stays as it is.
    """
    if not (found.sites and set(found.sites) <= files.keys() & sites.keys()):
        return found
    if found.code not in ("other-unit", "missing-column") and not found.spellings:
        return found
    filled = {site: {column_key(each.name): each for each in own if each.count} for site, own in sites.items()}
    if found.code == "other-unit":
        remedy, entries = _for_unit(found, filled)
    elif found.code == "missing-column":
        remedy, entries = _for_name(found, filled)
    else:
        remedy, entries = _for_values(found, filled)
    if not remedy:
        return found
    lines = [f"site_offers.{_key(files[site])}.{_key(found.column)} = {{ {each} }}" for site, each in entries.items()]
    return replace(found, remedy=remedy, lines=tuple(lines), setting="")


def with_conversion_option(found: Finding, file: str) -> Finding:
    """Return a finding in a table to predict for, with the option that converts the `file` of that name."""
    entries = {"other-unit": "scale = FACTOR", "unseen-category": 'values = { "OLD" = "NEW" }'}
    if found.code not in entries:
        return found
    setting = f"task.site_offers={{ {_key(file)} = {{ {_key(found.column)} = {{ {entries[found.code]} }} }} }}"
    lines = (f"--set {shlex.quote(setting)}",)
    return replace(found, remedy=f"{found.remedy} To convert this file as it is read, fill in and add:", lines=lines)


def _for_unit(found: Finding, sites: Sites) -> Advice:
    """Give the exact factor of a usual pair of units. One that is estimated from the data would bias the fit."""
    key = column_key(found.column)
    means = {site: own[key].mean for site, own in sites.items() if key in own}
    # Where two groups of sites are equally large, both have the finding, and the first site's unit is kept.
    others = statistics.median([mean for site, mean in means.items() if site not in found.sites] or [means[min(means)]])
    entries = {}
    for site in found.sites:
        if others / _SAME_UNIT < means[site] < others * _SAME_UNIT or means[site] == others:
            continue
        if usual := usual_conversion(found.column, means[site], others):
            offset = f", offset = {usual.offset:.6g}" if usual.offset else ""
            entries[site] = f"scale = {usual.scale:.6g}{offset}"
            units = f"If it is in {usual.source} here and in {usual.target} elsewhere, add under [task]:"
        else:
            entries[site] = "scale = FACTOR"
    if not entries:
        return "", {}
    if len(set(entries.values())) > 1 or "scale = FACTOR" in entries.values():
        units = "Add under [task], with the exact factor that turns the site's unit into the others':"
    return units, entries


def _for_values(found: Finding, sites: Sites) -> Advice:
    key = column_key(found.column)
    entries = {}
    for site in found.sites:
        labels = sites[site][key].categories if key in sites[site] else {}
        own = [(old, new) for old, new in found.spellings if old in labels or not labels]
        pairs = ", ".join(f"{_key(old)} = {_text(new) if new else 'VALUE'}" for old, new in own)
        entries[site] = f"values = {{ {pairs} }}"
    if all(new for _, new in found.spellings):
        return "If they are two categories, list both in task.categories. If they are one, add under [task]:", entries
    return "Add under [task], with the others' value for each, in quotes:", entries


def _for_name(found: Finding, sites: Sites) -> Advice:
    """Point to a site's columns that the others lack, since ignoring both names of one input would lose that input."""
    holders = [site for site, own in sites.items() if column_key(found.column) in own]
    if not holders:
        return "", {}
    spare = {
        site: [each.name for key, each in sites[site].items() if any(key not in sites[other] for other in holders)]
        for site in found.sites
    }
    if not all(spare.values()):
        return "", {}
    names = some(sorted({repr(name) for own in spare.values() for name in own}))
    remedy = f"If the site doesn't have it at all, list it in task.ignore. If it is the site's {names}, "
    if (len(holders), min(found.sites)) < (len(found.sites), min(holders)):  # the name that most sites use is kept
        return f"{remedy}settle the finding for that column.", {}
    entries = {site: f"column = {_text(own[0]) if len(own) == 1 else 'NAME'}" for site, own in spare.items()}
    return f"{remedy}add under [task]:", entries


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _text(value: str) -> str:
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").removesuffix("\n")
