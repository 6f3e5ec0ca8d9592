"""The commands that back up and restore a coordinator."""

from pathlib import Path
from typing import Annotated

import typer

import umbel
from umbel.cli.display import out as console

app = typer.Typer()


@app.command()
def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The coordinator's folder.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The backup to write. It must not exist yet.")],
    run: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Add a run that is not queued, or a folder of runs.")
    ] = None,
) -> None:
    """Write a coordinator's keys, settings, records and queued runs to one private file, even while it serves."""
    for line in umbel.backup(folder, file, runs=run or []):
        console.print(line)


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `umbel backup` wrote.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The coordinator's folder to make: new or empty.")],
    site: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A site that still takes part, with the same key.")
    ] = None,
    moved: Annotated[
        bool, typer.Option("--moved", help="The old coordinator was stopped before the backup, and stays stopped.")
    ] = False,
) -> None:
    """Verify a backup, and make a coordinator's folder from it."""
    for line in umbel.restore(file, folder, sites=site or [], moved=moved):
        console.print(line)
