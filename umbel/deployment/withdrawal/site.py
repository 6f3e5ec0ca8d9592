"""The site that withdraws, and how its results are taken out of the tables that hold them."""

import re
import statistics
from collections.abc import Mapping
from pathlib import Path

from umbel.common.storage.files import write_atomic
from umbel.common.storage.run_status import Record
from umbel.statistics.cohort.models import Cohort

NOTE = "it has withdrawn, and its results are deleted"
_UNNAMED = "a withdrawn site"


class WithdrawnSite:
    """Takes the site `name` out of results and texts. Each method gives the same result when it is applied twice.

    A total over several sites stays, and so does the list of the sites that it covers, since a reader needs that.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        # "north" is not named by "north-2", "north.b" or "runs/north/". A terminal's colour code may precede it.
        self._mention = re.compile(rf"(?:(?<![\w./-])|(?<=\[0m)){re.escape(name)}(?![\w/-]|\.\w)")

    def is_named_in(self, text: str) -> bool:
        return self._mention.search(text) is not None

    def unnamed(self, text: str) -> str:
        """Return `text` with other words in place of the site's name. A name such as 2 stays, as it may be a count."""
        if not any(map(str.isalpha, self.name)):
            return text
        return self._mention.sub(_UNNAMED, text)

    def without_lines(self, text: str) -> str:
        """Return a log without the lines that name the site."""
        return "".join(line for line in text.splitlines(keepends=True) if not self.is_named_in(line))

    def without_message(self, message: str) -> str:
        """Return an error's message, or a fixed one if it names the site, whose data it may then describe."""
        return "The message named a site that has withdrawn, and is deleted." if self.is_named_in(message) else message

    def without_reason(self, reasons: Mapping[str, str]) -> dict[str, str]:
        """Return the reasons why sites are missing from a result, without this site's, which can tell of its data."""
        return {site: NOTE if site == self.name else reason for site, reason in reasons.items()}

    def is_alone_in(self, results: Record) -> bool:
        """Return whether the pooled scores in the contents of a sites.json are of this site's patients alone."""
        scored = [site for site, own in results.get("sites", {}).items() if "metrics" in own]
        return results.get("overall", {"sites": scored})["sites"] == [self.name]

    def without_scores(self, results: Record) -> Record:
        """Return the contents of a sites.json without the site's scores, and with the means of the other sites."""
        if self.name not in results.get("sites", ()):
            return results
        sites = results["sites"] | {self.name: {"note": NOTE}}
        others = {site: own for site, own in sites.items() if "metrics" in own}
        is_alone = self.is_alone_in(results)
        summary = {}
        for metric, before in results["summary"].items():
            dropped = {"unweighted_mean", "weighted_mean"}
            if before.get("worst_site") == self.name:
                dropped |= {"worst_site", "worst"}
            if is_alone:
                dropped |= {"overall", "overall_lacks"}
            summary[metric] = {key: value for key, value in before.items() if key not in dropped}
            summary[metric] |= _means(others, metric)
        kept = {key: value for key, value in results.items() if not (is_alone and key == "overall")}
        return kept | {"sites": sites, "summary": summary}

    def without_differences(self, differences: Record) -> Record | None:
        """Return two models' paired differences, or None if they come from this site's patients alone."""
        if differences.get("sites") == [self.name]:
            return None
        return differences | {"left_out": self.without_reason(differences.get("left_out", {}))}

    def without_cohort(self, cohort: Cohort) -> Cohort:
        """Return a cohort without the site's own column of Table 1 and its own survival curve."""
        declined = self.without_reason(cohort.declined)
        if cohort.sites == [self.name]:
            return Cohort(by=cohort.by, declined=declined, problem="its only site has withdrawn")
        cohort = cohort.model_copy(update={"declined": declined}, deep=True)
        names = [group.name for group in cohort.groups]
        for variable in cohort.baseline:
            variable.withheld = self.unnamed(variable.withheld)
        if not (is_by_site(cohort) and self.name in names):
            return cohort
        place = names.index(self.name)
        del cohort.groups[place]
        for variable in cohort.baseline:
            del variable.groups[place : place + 1]
            variable.smd = variable.largest_smd = None  # each compares the site with another
        if cohort.survival:
            cohort.survival.curves = [curve for curve in cohort.survival.curves if curve.group != self.name]
        return cohort


def is_by_site(cohort: Cohort) -> bool:
    """Return whether each group of a cohort's tables is one site.

    Names alone can mislead, as with the sites 1, 2 and 3 and three stages. They decide only if the cohort doesn't say.
    """
    if cohort.by_site is not None:
        return cohort.by_site
    names = {group.name for group in cohort.groups} - {None}
    return bool(names) and names <= set(cohort.sites) and cohort.outcomes.keys() != names


def rewrite(path: Path, text: str) -> None:
    """Replace an existing file's text if it differs, and keep the file's mode."""
    content = text.encode(errors="surrogateescape")
    if path.read_bytes() != content:
        write_atomic(path, content, mode=path.stat().st_mode & 0o777)


def read_text(path: Path) -> str:
    """Return a file's text as an editor may have saved it, such that `rewrite` restores any bytes that are no text."""
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def _means(scored: Mapping[str, Record], metric: str) -> Record:
    """Return the fields of a metric's summary in sites.json that count or average these sites' values."""
    values = {site: own["metrics"][metric]["value"] for site, own in scored.items() if metric in own["metrics"]}
    defined = {site: value for site, value in values.items() if value is not None}
    found: Record = {"sites": len(defined), "undefined_at": sorted(values.keys() - defined.keys())}
    if defined:
        found["unweighted_mean"] = statistics.fmean(defined.values())
        if all(sizes := [scored[site].get("n") or 0 for site in defined]):
            found["weighted_mean"] = statistics.fmean(defined.values(), sizes)
    return found
