"""The commands that start a project, and that compare its runs."""

from pathlib import Path
from typing import Annotated

import typer

import umbel
from umbel.cli.display import out as console
from umbel.cli.display import progress, show_cells, show_rows, show_sweep
from umbel.cli.options import Experiment, Sets, overrides
from umbel.cli.studies import show_study
from umbel.common.preload import preload

app = typer.Typer()


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The project's folder.")]) -> None:
    """Start a project with your own model and data."""
    print(*umbel.init(folder), sep="\n")
    console.print(f"Try it with: umbel simulate {folder / 'experiment.toml'}")


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: report.html, or comparison.html.")] = None,
) -> None:
    """Write one run's page, or compare several."""
    print(umbel.report(*folders, out=out))


@app.command()
def sweep(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The sweep's folder. Give it again to go on.")],
    experiment: Experiment = None,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to try, such as train.lr=0.1,0.2.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=10_000, help="How many seeds, from 0.")] = 1,
    sets: Sets = None,
) -> None:
    """Run a grid of settings and seeds, and compare them."""
    preload("umbel.studies.sweep")
    from umbel.common.config.overrides import parse_grid

    values = parse_grid(grid or [])
    with progress(every_round=False) as show:
        rows = umbel.sweep(experiment, grid=values, seeds=seeds, overrides=overrides(sets), out=out, on_round=show)
    show_sweep(rows, out)
    if failed := sum(row["failed"] for row in rows):
        raise umbel.RunError(f"{failed} run(s) failed.")


@app.command()
def study(
    file: Annotated[str, typer.Argument(metavar="STUDY|FILE", help="A study file, or flamby or niid-bench.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The study's folder. Give it again to go on.")],
    sets: Sets = None,
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="Look for the data's files in here.")] = None,
    row: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this row.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="How many seeds, in place of the file's.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Runs side by side. Default: GPUs, or cores.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="HOST:PORT|local", help="Run them on Ray.")] = None,
) -> None:
    """Run a study's rows, grid and seeds, and write its table as CSV, Markdown and LaTeX."""
    preload("umbel.studies.command")
    from umbel.studies.command import run_study

    tables = run_study(
        file, out=out, overrides=overrides(sets), data=data, rows=row or (), seeds=seeds, workers=workers, ray=ray
    )
    for part, results in tables.items():
        show_study(part, results)
    show_rows({"tables and charts": out, "report": out / "report.html"})
    if failed := sum(line["failed"] for results in tables.values() for line in results.rows):
        raise umbel.RunError(f"{failed} run(s) are missing from the table.")


@app.command()
def partition(
    experiment: Experiment = None,
    sets: Sets = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the partition in this CSV file.")] = None,
) -> None:
    """Show how an experiment splits its data among simulated sites."""
    sites = umbel.partition(experiment, overrides=overrides(sets), out=out)
    rows = [
        [site, str(own["examples"]), "  ".join(f"{name}: {count}" for name, count in own["classes"].items())]
        for site, own in sites.items()
    ]
    show_cells(["site", "examples", "classes"], rows)
