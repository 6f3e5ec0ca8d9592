"""The commands `stats` and `compare`, and the tables of `study` in the terminal."""

import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

import umbel
from umbel.cli.display import out as console
from umbel.cli.display import progress, show_cells, show_cohort, show_rows
from umbel.cli.options import Experiment, Json, RealSites, Sets, overrides
from umbel.common.preload import preload

if TYPE_CHECKING:
    from umbel.studies.table.layout import Cell, Layout
    from umbel.studies.table.results import Results

app = typer.Typer()
_MOST_COLUMNS = 200  # that `stats` prints


@app.command()
def stats(
    experiment: Annotated[str, typer.Argument(metavar="RECIPE|FILE", help="An experiment with a table, or the table.")],
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Give the baseline table by this column.")] = None,
    sets: Sets = None,
    coordinator: RealSites = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The page. Default: statistics.html.")] = None,
    as_json: Json = False,
) -> None:
    """Describe each column, at each site and overall, list the findings, and draft the study's keys."""
    from umbel.data.tables.disagreements import Disagreement
    from umbel.reports.statistics import column_table, finding_table

    page = out or (None if as_json else Path("statistics.html"))
    found = umbel.stats(experiment, by=by, overrides=overrides(sets), coordinator=coordinator, out=page)
    if as_json:
        print(json.dumps(found))
        return
    show_cells(*column_table(dict(itertools.islice(found["columns"].items(), _MOST_COLUMNS))))
    if len(found["columns"]) > _MOST_COLUMNS:
        console.print(f"--json has the other {len(found['columns']) - _MOST_COLUMNS:,} columns.")
    for code, effect, text in finding_table(found["findings"])[1]:
        console.print(f"{effect}: {text} [{code}]", style="yellow", markup=False)
    for each in (Disagreement(**each) for each in found["disagreements"][:_MOST_COLUMNS]):
        if not each.is_a_finding:
            console.print(str(each), markup=False)
    print(f"\n{found['draft']}")
    show_rows({"charts, and each site": page})
    if "cohort" in found and page:
        show_cohort(found["cohort"], page)


@app.command()
def compare(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The comparison's folder. Give it again to go on.")],
    experiment: Experiment = None,
    sets: Sets = None,
    coordinator: RealSites = None,
    leave_one_out: Annotated[
        bool, typer.Option("--leave-one-out", help="Instead, train without each site and test on it.")
    ] = False,
    folds: Annotated[int | None, typer.Option(metavar="K", help="Instead, cross-validate in K folds.")] = None,
) -> None:
    """Train federated, at each site alone and pooled, and test each model at every site. Or validate the model."""
    preload("umbel.studies.compare")
    from umbel.reports.scores.baselines import baseline_notes, baseline_table
    from umbel.reports.scores.validation import validation_notes, validation_table

    with progress(every_round=False) as show:
        found = umbel.compare(
            experiment,
            overrides=overrides(sets),
            out=out,
            coordinator=coordinator,
            leave_one_out=leave_one_out,
            folds=folds,
            on_round=show,
        )
    design = found.get("design")
    show_cells(*(validation_table(found) if design else baseline_table(found)))
    for note in validation_notes(found) if design else baseline_notes(found):
        console.print(note, style="yellow")
    show_rows({"table": out / f"{design or 'comparison'}.csv", "report": out / f"{design or 'comparison'}.html"})
    if failed := sum("failed" in own for own in found.get("tests", {}).values()):
        raise umbel.RunError(f"{failed} row(s) have no results.", code="rows-missing")


def show_study(part: str, results: "Results") -> None:
    """Print a study's table with its caption and notes. With a grid, the paper's layout follows the detailed one."""
    from umbel.studies.table.layout import as_in_a_paper, detailed, footnotes, visible

    if part:
        console.print(f"\n{visible(part)}", style="bold")
    _show_layout(detailed(results))
    if len((paper := as_in_a_paper(results)).header) > 2:
        console.print()
        _show_layout(paper)
    starred = ["A star marks the best."] if any(row["best"] for row in results.rows) else []
    console.print(visible(" ".join([*results.caption, *starred])))
    for note in footnotes(results):
        console.print(note, style="yellow")


def _show_layout(layout: "Layout") -> None:
    """Print a table in aligned columns. The best result is bold, and has a star since a log has no bold."""

    def drawn(cell: "Cell") -> Text:
        text = (f"{cell.text} *", "bold") if cell.is_best else cell.text
        return Text.assemble(text, f" ({cell.remark})" if cell.remark else "")

    lines = [list(map(Text, layout.header)), *(list(map(drawn, row)) for row in layout.rows)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)]
    for line in lines:
        for cell, width in zip(line[:-1], widths, strict=False):
            cell.align("left", width)
        console.print(Text("  ").join([Text(), *line]))
