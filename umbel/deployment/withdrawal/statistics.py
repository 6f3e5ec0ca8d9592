"""Deleting a site's statistics from the pages of `umbel stats`."""

import json
from collections.abc import Sequence
from pathlib import Path

from umbel.common.storage.run_status import Record
from umbel.deployment.records.statistics_pages import StatisticsPage, keep_page
from umbel.deployment.withdrawal.site import WithdrawnSite
from umbel.reports.cohort import write_cohort_tables
from umbel.reports.cohort.files import COHORT_TABLES
from umbel.reports.statistics import write_statistics
from umbel.statistics.cohort.models import Cohort


def has_results(page: StatisticsPage, site: WithdrawnSite) -> bool:
    return _without(page.found, site) != page.found


def erase_from_page(state: Path, page: StatisticsPage, copies: Sequence[Path], site: WithdrawnSite) -> None:
    """Write each of a page's `copies` again without the site, with the cohort's files beside it."""
    found = _without(page.found, site)
    kept = []
    for path in copies:
        beside = [path.with_name(f"{path.stem}-{name}") for name in COHORT_TABLES]
        if "cohort" in page.found and any(each.exists() for each in beside):
            for each in beside:
                each.unlink(missing_ok=True)
            if found:
                write_cohort_tables(Cohort.model_validate(found["cohort"]), path.parent, prefix=f"{path.stem}-")
        if found:
            write_statistics(found, path)
            kept.append(keep_page(state, path, found))
        else:
            path.unlink()
    if page.record not in kept:
        page.record.unlink()


def _without(found: Record, site: WithdrawnSite) -> Record:
    """Return the result of `umbel.stats` without the site's own, or {} if it describes no other site."""
    if list(found["sites"]) == [site.name]:
        return {}
    findings = [
        {key: site.unnamed(value) if key in ("where", "found", "remedy") else value for key, value in each.items()}
        for each in found["findings"]
        if each["where"] != site.name
    ]
    disagreements = [
        each | {"sites": [name for name in each["sites"] if name != site.name], "detail": site.unnamed(each["detail"])}
        for each in found["disagreements"]
        if each["sites"] != [site.name]
    ]
    kept = found | {"findings": findings, "disagreements": disagreements}
    kept["sites"] = {name: own for name, own in found["sites"].items() if name != site.name}
    if "cohort" in found:
        kept["cohort"] = json.loads(site.without_cohort(Cohort.model_validate(found["cohort"])).model_dump_json())
    return kept
