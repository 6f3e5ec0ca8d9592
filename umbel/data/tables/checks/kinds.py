"""The kinds of finding that a table can raise. A real site may report these codes, and no others."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from umbel.common.findings import Finding

AT_SITE = "finding-at-site"  # what a real site reports in place of a finding that rests on a few patients


class Kind(NamedTuple):
    """What a finding's code means in general, with no word about any particular data.

    Attributes:
        meaning: What is wrong, as the rest of a sentence that begins with the column or the table.
        remedy: What settles the finding.
        setting: The key under `[task]` that settles it by naming the column, if there is one.
        acceptable: Whether `task.accept` can settle it.
    """

    meaning: str
    remedy: str
    setting: str = ""
    acceptable: bool = True


_IGNORE = "List it in task.ignore."
_MAP = "Have the site map its values to the study's, with `values` in its task.offer, or mend the table."
FINDING_KINDS: Mapping[str, Kind] = {
    "id-as-input": Kind(
        "seems to number the patients or the rows",
        "List it in task.ignore, or name it in task.provider_column if it is the patient's id.",
        "ignore",
    ),
    "identifier": Kind(
        "seems to name patients, so it is no category",
        "If it is the patient's id, set task.provider_column. Otherwise list it in task.ignore. If many patients do "
        "share each value, and the table has a row for each patient, set task.one_row_per_patient=true.",
        "ignore",
        acceptable=False,
    ),
    "too-many-categories": Kind("has too many different texts to be a category", _IGNORE, "ignore", acceptable=False),
    "date-as-input": Kind(
        "holds dates", "List it in task.ignore. If the time matters, give the table an age or a duration.", "ignore"
    ),
    "clock-as-input": Kind(
        "holds hours and minutes as text, so each time would be a category",
        "Give the table a number of minutes in its place, or list it in task.ignore.",
    ),
    "blank-for-no": Kind(
        'seems to be empty for "no", which would count as unknown',
        'Write 0 into those cells, or have the site map them with `values = { "" = "0" }` in its task.offer.',
    ),
    "input-on-other-row": Kind(
        "is on other rows than the outcome, where it would count as unknown",
        "Export the table with a patient's inputs in each row that has the outcome, or list it in task.ignore.",
    ),
    "repeated-patients": Kind(
        "seems to name patients with several rows, which would count as different patients",
        "Name it in task.provider_column. If each row is another patient, set task.one_row_per_patient=true.",
    ),
    "several-endpoints": Kind(
        "names several endpoints for each patient, whose rows would be fitted as one outcome",
        "Export the table with the rows of one endpoint.",
    ),
    "mixed-units": Kind("seems to have rows in two units", "Convert those rows in the table."),
    "event-or-censoring": Kind(
        "is named for censoring, so 1 may not be the event",
        'Set task.event_value = "0" if 1 means censored, as in CDISC\'s CNSR, or "1" if it means the event.',
        acceptable=False,
    ),
    "outcome-leak": Kind(
        "gives the outcome away", "List it in task.ignore, unless it is known before the outcome.", "ignore"
    ),
    "likely-missing-code": Kind(
        'has a value that seems to stand for "unknown"', "List that value in task.missing.", "missing"
    ),
    "doubled-rows": Kind("has rows more than once", "Export the table again, with each row once."),
    "other-unit": Kind(
        "seems to be in another unit at some site",
        "Have the site convert it, with `scale` in its task.offer, or mend the table.",
    ),
    "other-coding": Kind("seems to have other codes at some site", _MAP),
    "other-spelling": Kind(
        "seems to spell one category in two ways", f"{_MAP} If they are two categories, list both in task.categories."
    ),
    "missing-column": Kind(
        "is missing at some site, where all its cells would count as unknown",
        "Have the site offer it under this name, or list it in task.ignore.",
        "ignore",
    ),
    "numbers-and-text": Kind(
        "holds numbers at some sites and text at others",
        "Give a number for each text with `values` in task.offer, mend the table, or list the column in "
        "task.categorical or task.ignore.",
        acceptable=False,
    ),
    "unseen-category": Kind(
        "has a category that the model has no input for, which would count as unknown",
        "Mend its spelling, or list all the column's categories in task.categories and train with those.",
    ),
    "unknown-category": Kind(
        "has a value that task.categories doesn't list",
        "Mend it, map it in the site's task.offer, or list it in task.categories or task.missing.",
        acceptable=False,
    ),
    "unknown-class": Kind(
        "has a class that the study doesn't list",
        "Mend it, map it in the site's task.offer, or list it in task.classes or task.missing.",
        acceptable=False,
    ),
    "unknown-event-code": Kind(
        "has codes that are not one for the event and one for censoring",
        "Set task.event_value to what stands for an event, and use the same codes at every site. If there are "
        "competing events, list all the column's codes in task.categories: all but task.event_value are then censored.",
        acceptable=False,
    ),
    "outside-limits": Kind(
        "has a value outside task.limits",
        "Mend it, list it in task.missing if it stands for an unknown value, or widen task.limits.",
        acceptable=False,
    ),
    "unknown-column": Kind("is declared, and the table doesn't have it", "Mend its name.", acceptable=False),
    AT_SITE: Kind(
        "has a finding that the site keeps to itself",
        "Mend the table, or declare or accept what the site's operator reports.",
        acceptable=False,
    ),
}


def finding(code: str, column: str, detail: str = "", **fields: Any) -> Finding:
    """Return a finding that stops the run. `detail` is what was seen in the data, and `column` may be empty."""
    kind = FINDING_KINDS[code]
    subject = f"The column {column!r}" if column else "The table"
    found = f"{subject} {kind.meaning}: {detail}." if detail else f"{subject} {kind.meaning}."
    return Finding(
        code=code,
        found=found,
        column=column,
        remedy=kind.remedy,
        stops=True,
        setting=kind.setting,
        acceptable=kind.acceptable,
        **fields,
    )
