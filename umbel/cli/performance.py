"""What the terminal shows of a finished model's pooled results, and of its differences from another model."""

from dataclasses import replace
from pathlib import Path

from umbel.cli.display import out, show_cells, show_rows, show_section, show_site_results
from umbel.metrics.differences import Differences
from umbel.metrics.performance import Decision, Performance, read_performance
from umbel.reports import regression
from umbel.reports.formats.sections import declined_sentences
from umbel.reports.scores import performance as text
from umbel.reports.scores.site_results import MAIN_METRICS
from umbel.reports.study import is_solved, outcome_of
from umbel.server.folder import RunFolder

_MOST_RATIOS = 60


def show_fit(run: RunFolder) -> None:
    """Print a regression's ratios or why it has none, and name any site that has declined the fit."""
    config = run.config()
    fit = regression.read_fit(run.model_path) if is_solved(config) else None
    if fit is None:
        declined = {event.site: event.detail for event in run.events() if event.kind == "declined"}
        for sentence in filter(None, [regression.why_no_ratios(config, fit), *declined_sentences(declined)]):
            out.print(sentence, style="yellow")
        return
    section = regression.fit_section(fit, outcome_of(config))
    if section.table and (more := len(section.table[1]) - _MOST_RATIOS) > 0:
        header, rows = section.table
        notes = [f"The report has {more} more rows.", *section.notes]
        section = replace(section, table=(header, rows[:_MOST_RATIOS]), notes=notes)
    show_section(section)
    show_rows({name.partition(".")[0]: run.path / name for name in regression.FILES if (run.path / name).exists()})
    out.print()


def show_stored(folder: Path) -> None:
    """Print each site's results and the pooled ones, from a run's folder or an external evaluation's."""
    show_site_results(results := RunFolder(folder).site_results())
    performance = read_performance(folder)
    if performance:
        _show_performance(performance, folder)
    elif "threshold" in results:
        out.print(Decision(**results["threshold"]).sentence())


def _show_performance(performance: Performance, folder: Path) -> None:
    """Print the metrics with their intervals, the threshold, the subgroups, and the files that `folder` has of them."""
    which = "external" if performance.external else "test"
    where = f"of {len(performance.sites)} site(s)" if performance.sites else "at the server"
    out.print(f"The model of round {performance.round} on {performance.n:,} {which} examples {where}", style="bold")
    show_cells(*text.metric_table(performance))
    if performance.threshold:
        out.print(performance.threshold.sentence())
    if performance.subgroups:
        names = [name for name in performance.metrics if name in MAIN_METRICS]
        show_cells(*text.subgroup_table(performance, names or None))
        for note in text.subgroup_notes(performance):
            out.print(note)
    show_rows({name.partition(".")[0]: folder / name for name in text.FILES if (folder / name).exists()})


def show_differences(differences: Differences) -> None:
    where = f" of {len(differences.sites)} site(s)" if differences.sites else ""
    out.print(f"Both models on the same {differences.n:,} examples{where}", style="bold")
    show_cells(*text.difference_table(differences))
    for note in text.difference_notes(differences):
        out.print(note)
