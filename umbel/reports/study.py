"""The results of a study of a table, in the order of a paper: the cohort, the ratios, the curves and the subgroups."""

import json
from collections.abc import Iterator, Mapping

from umbel.common.config.schema import Config
from umbel.common.storage.files import csv_text
from umbel.metrics.performance import Performance
from umbel.reports.formats.sections import Section, named_sites
from umbel.reports.scores import performance as text
from umbel.reports.scores.curves import calibration_svg, roc_svg
from umbel.reports.scores.site_results import MAIN_METRICS, metric_name
from umbel.statistics.cohort.models import Cohort
from umbel.statistics.trees.importances import IMPORTANCES_NOTE

_OF_SURVIVAL = {"event": "events", "censored": "censored"}
_MOST_OUTCOMES = 6  # that get a tile each


def is_solved(config: Config) -> bool:
    """Return whether a solver fits the run's model, so that the run has no rate, no local steps and no best round."""
    return config.task.options.get("solver") == "newton" or bool(config.task.options.get("trees"))


def outcome_of(config: Config) -> str:
    """Return the name of the column with the outcome, or with the times of a study of survival."""
    return str(config.task.options.get("time") or config.task.options.get("target") or "")


def cohort_counts(cohort: Cohort, outcome: str) -> list[tuple[str, str]]:
    """Return (name, count) pairs of the patients, the sites, and the rows with each outcome."""
    if cohort.problem or not cohort.rows:
        return []
    counts = [("patients", f"{cohort.patients:,}")]
    if cohort.rows != cohort.patients:
        counts.append(("rows", f"{cohort.rows:,}"))
    if len(cohort.sites) > 1:
        counts.append(("sites", f"{len(cohort.sites):,}"))
    if len(cohort.outcomes) <= _MOST_OUTCOMES:
        for label, count in cohort.outcomes.items():
            name = f"{outcome or 'outcome'} = {label}"
            if list(cohort.outcomes) == list(_OF_SURVIVAL):
                name = _OF_SURVIVAL[label]
            counts.append((name, f"{count:,} ({count / cohort.rows:.1%})"))
    return counts


def importance_section(notes: Mapping[str, str]) -> Section | None:
    """Return how much trees use each column, from the metadata of a model's file, or None for another model."""
    if IMPORTANCES_NOTE not in notes:
        return None
    whole = json.loads(notes[IMPORTANCES_NOTE])
    rows = [[column, f"{share:.1%}", str(splits)] for column, _, share, splits in whole[1:]]
    return Section(
        "What the trees use",
        ["Boosted trees have no ratios. This is each column's share of their gain on the training rows."],
        table=(["Column", "Share of the gain", "Splits"], rows),
        notes=["A share has no direction and no interval, and favours columns with many values."],
        file="importances.csv",
        csv=csv_text(whole),
    )


def performance_sections(performance: Performance) -> Iterator[Section]:
    """Yield the pooled test metrics with the ROC and calibration curves, and then any subgroups."""
    where = f" at {named_sites(performance.sites)}" if len(performance.sites) > 1 else ""
    events = "" if performance.events is None else f", {performance.events:,} of them with the event"
    lead = [f"The model on {performance.n:,} test rows{where}{events}. None of them was used to fit it."]
    if performance.threshold:
        lead.append(performance.threshold.sentence())
    undefined = {name: each.undefined for name, each in performance.metrics.items() if each.undefined}
    header, rows = text.metric_table(performance)
    rows.sort(key=lambda row: (row[0].replace(" ", "_") not in MAIN_METRICS, row[0] == "loss"))
    plots = {"roc.svg": roc_svg(performance), "calibration.svg": calibration_svg(performance)}
    yield Section(
        "How well the model predicts",
        lead,
        [f"The site {site} is not in these results: {reason}." for site, reason in performance.left_out.items()],
        (header, [[metric_name(name), value] for name, value in rows]),
        [f"{metric_name(name)} is undefined: {why}." for name, why in undefined.items()],
        {name: plot for name, plot in plots.items() if plot},
        file="performance.csv",
    )
    if performance.subgroups:
        header, rows = text.subgroup_table(performance, [*filter(performance.metrics.get, MAIN_METRICS)] or None)
        yield Section(
            "Subgroups",
            ["The same test rows, with 95% intervals. The download has every metric."],
            table=(list(map(metric_name, header)), rows),
            notes=text.subgroup_notes(performance),
            file="subgroups.csv",
            csv=text.subgroups_csv(performance),
        )
