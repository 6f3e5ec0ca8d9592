"""The commands that start a project, and that compare its runs."""

from pathlib import Path
from typing import Annotated

import typer

import umbel
from umbel.cli.display import out as console
from umbel.cli.display import progress, show_sweep
from umbel.cli.options import Experiment, Sets, overrides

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
    from umbel.common.config.overrides import parse_grid

    values = parse_grid(grid or [])
    with progress(every_round=False) as show:
        rows = umbel.sweep(experiment, grid=values, seeds=seeds, overrides=overrides(sets), out=out, on_round=show)
    show_sweep(rows, out)
    if failed := sum(row["failed"] for row in rows):
        raise umbel.RunError(f"{failed} run(s) failed.")
