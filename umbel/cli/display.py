"""What the terminal shows: progress, warnings and the closing summary."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from umbel.common.storage.metrics import (
    EPSILONS,
    OF_PLUGINS,
    SCORED_ON,
    USERS,
    chose_alone,
    is_user_detail,
    spread_text,
)
from umbel.common.storage.run_status import Display

if TYPE_CHECKING:
    from umbel.api.result import OnRound, Result
    from umbel.reports.formats.sections import Section


def escaped(text: str, *, keep: str = "") -> str:
    """Replace control characters, apart from those in `keep`, by Python's escapes, so a terminal can't act on them."""
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)


class PlainConsole(Console):
    """A console that escapes control characters, so names from files or other machines can't control the terminal."""

    def print(self, *objects: Any, **options: Any) -> None:
        super().print(*(escaped(each, keep="\n\t") if isinstance(each, str) else each for each in objects), **options)


# Soft wrapping keeps paths whole.
out = PlainConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = PlainConsole(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
# The endings of metrics that are left out of the progress line, which has no room for them.
_DETAILS: tuple[str, ...] = ("_f1", "_sensitivity", "_specificity", "_brier", "_mean_auroc", "_within_sites")
_DETAILS += ("_ppv", "_npv", "_calibration_error", "_calibration_intercept", "_calibration_slope")
_FEW_SITES = 20
_SCORES = (*SCORED_ON, *OF_PLUGINS, *EPSILONS)


class ConsoleHandler(logging.Handler):
    """A logging handler that prints to standard error, with warnings and errors in yellow.

    A command may read the same data several times, and each warning about it is printed once.
    """

    dated = False  # whether each line begins with the time, as a service's do

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and record.name.startswith(("umbel.tasks", "umbel.data")):
            if record.getMessage() in self._printed:
                return
            self._printed.add(record.getMessage())
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S%z ", time.localtime(record.created)) if self.dated else ""
        with suppress(OSError):  # a log on a full disk must not stop a service
            err.print(stamp + self.format(record), style="yellow" if record.levelno >= logging.WARNING else None)


@contextmanager
def progress(*, every_round: bool = True) -> Iterator["OnRound"]:
    """Yield an `on_round` callback that shows a live bar on a terminal, and a line for each round anywhere else."""
    columns = SpinnerColumn(), TextColumn("round"), MofNCompleteColumn(), BarColumn(20), TimeElapsedColumn()
    with Progress(
        *columns, TextColumn("{task.description}", markup=False), console=err, disable=not err.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=None)
        latest = dict[str, Any]()

        def show(record: dict[str, Any], rounds: int) -> None:
            metrics = {name: value for name, value in record.items() if name.startswith(("train_loss", *_SCORES))}
            metrics = {name: value for name, value in metrics.items() if not name.endswith(_DETAILS)}
            metrics = {name: value for name, value in metrics.items() if not is_user_detail(name)}
            latest.update(metrics)
            if err.is_terminal:
                bar.update(task, completed=record["round"], total=rounds, description=_metrics(latest))
            elif every_round or record["round"] == rounds:
                err.print(f"round {record['round']}/{rounds}  {_metrics(metrics)}")

        yield Display(show)


def show_result(result: "Result") -> None:
    """Print the summary at the end of a run: its last scores, traffic, folder, privacy guarantee and any warnings."""
    from umbel.cli.performance import show_fit, show_stored
    from umbel.reports.scores.performance import without_repeats
    from umbel.reports.scores.users import user_sections
    from umbel.reports.study import is_solved
    from umbel.server.folder import RunFolder

    run = RunFolder(result.folder)
    last = result.metrics[-1] if result.metrics else {"round": 0, "clock": 0}
    timed = last["clock"] is not None  # client-level privacy withholds the times
    took = f" in {sum(line['seconds'] for line in result.metrics):.1f} s" if timed else ""
    out.print(result.stopped or f"Finished {last['round']} rounds{took}.", style="bold")
    scores = {name: value for name, value in last.items() if name.startswith(_SCORES) and not name.startswith(USERS)}
    if run.config().task.name == "tabular":
        scores = without_repeats(scores, run, last["round"])
    rows = {name: _number(value) for name, value in scores.items()}
    if epsilons := [name for name in EPSILONS if scores.get(name) is not None]:
        from umbel.privacy.budget import rounded_up

        rows |= {name: rounded_up(scores[name]) for name in epsilons}  # as the guarantee below states them
    if (best := result.best) and not is_solved(run.config()):
        end = "lowest" if best.get("lowest") else "highest"
        rows["best"] = f"round {best['round']}, with the {end} {best['figure']} ({_number(best['value'])})"
    if timed and run.on_virtual_clock():
        rows["virtual time"] = f"{last['clock']:,.1f} s"
    for name in ("bytes_up", "bytes_down"):
        if name in last:
            rows[name] = decimal(sum(line[name] for line in result.metrics))
    show_rows({**rows, "results": result.folder, "report": result.folder / "report.html"})
    show_fit(run)
    show_stored(result.folder)
    for section in user_sections(run.config(), result.metrics, result.best):
        show_section(section)
    if last.keys() & {*EPSILONS, "wrapped"}:  # the run had differential privacy or secure aggregation
        out.print(result.guarantee)
    for reason in result.unsound:
        out.print(f"This run is unsound: {reason}", style="bold yellow")


def show_adaptation(summary: Mapping[str, Any], folder: Path) -> None:
    """Print the results of `umbel.adapt`: how the sites' personalised models compare with training alone."""
    notes = Counter(site["note"] for site in summary["sites"].values() if "note" in site)
    out.print(
        f"Mean {summary['figure']} on held-out data at {len(summary['sites']) - notes.total()} sites", style="bold"
    )
    show_rows(summary["means"])
    before = summary["better_alone_before"]
    after = summary["better_alone_after"]
    if before is not None and after is not None:
        out.print(f"Better off alone: {before:.0%} of the sites before adaptation, and {after:.0%} after.")
        if after > 0.5:
            out.print("Most sites are still better off alone. To have them start there, --set adapt.prefer=alone.")
    if choices := Counter(site["chosen"] for site in summary["sites"].values() if "chosen" in site):
        counts = ", ".join(f"{method} at {count}" for method, count in choices.most_common())
        out.print(f"The sites chose: {counts}.")
    if alone := chose_alone(summary):
        out.print(f"{alone} site(s) chose the model that they trained alone, and so gained nothing from joining.")
    for note, count in notes.items():
        out.print(f"No scores from {count} site(s): {note}.")
    out.print(f"Each site's scores are in {folder / 'adaptation.csv'}.")


def show_sweep(rows: Sequence[Mapping[str, Any]], folder: Path) -> None:
    """Print the table and the notes of a sweep, from the result of `umbel.sweep`."""
    names = [
        name for name in dict.fromkeys(name for row in rows for name in row) if not name.endswith(("_sd", "notes"))
    ]
    cells = [
        {
            name: spread_text(row[name], row[f"{name}_sd"]) if f"{name}_sd" in row else row.get(name, "")
            for name in names
        }
        for row in rows
    ]
    show_table("mean ± standard deviation", cells)
    for number, row in enumerate(rows, 1):
        if row["notes"]:
            out.print(f"Row {number}: {row['notes']}.", style="yellow")
    show_rows({"table": folder / "summary.csv", "report": folder / "report.html"})


def show_rows(rows: Mapping[str, Any]) -> None:
    """Print names and values in two aligned columns."""
    width = max(map(len, rows), default=0)
    for name, value in rows.items():
        out.print(f"  {name.replace('_', ' '):<{width}}  {escaped(_number(value))}")


def show_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Print dicts with the same keys as a table under a title."""
    out.print(f"{title.capitalize()}{'' if rows else ': none'}", style="bold")
    if rows:
        show_cells(list(rows[0]), [[str(value) for value in row.values()] for row in rows])


def show_site_results(results: Mapping[str, Any]) -> None:
    """Print the task's headline metric at each site, or only its summaries if the sites are many."""
    from umbel.reports.scores.site_results import site_notes, site_table

    if results.get("summary"):
        header, rows = site_table(results, [results["figure"]] if results["figure"] in results["summary"] else None)
        count = len(results["sites"])
        show_cells(header, rows if count <= _FEW_SITES else rows[count:])
    if results:
        for note in site_notes(results)[:_FEW_SITES]:
            out.print(note)


def show_cohort(found: Mapping[str, Any], page: Path) -> None:
    """Print the `cohort` of `umbel.stats`, and name the files that lie beside its `page`."""
    from umbel.reports.cohort import cohort_files, cohort_sections
    from umbel.statistics.cohort.models import Cohort

    cohort = Cohort.model_validate(found)
    for section in cohort_sections(cohort):
        show_section(section)
    for name in cohort_files(cohort):
        out.print(f"  {page.with_name(f'{page.stem}-{name}')}")


def show_section(section: "Section") -> None:
    """Print a section's title, its table and its sentences."""
    out.print(f"\n{escaped(section.title)}", style="bold")
    if section.lead:
        out.print(escaped(" ".join(section.lead)))
    for warning in section.warnings:
        out.print(escaped(warning), style="yellow")
    if section.table:
        show_cells(*section.table)
    for note in section.notes:
        out.print(escaped(note))


def show_cells(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a header and rows of text in aligned columns."""
    lines = [list(map(escaped, line)) for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        out.print("  " + "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _metrics(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {_number(value)}" for name, value in metrics.items())


def _number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "not finite" if value is None else str(value)
