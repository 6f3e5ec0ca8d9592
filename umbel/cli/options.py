"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

Experiment = Annotated[
    str | None, typer.Argument(metavar="[RECIPE|FILE]", help="A recipe's name or a TOML file. Default: digits.")
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as train.lr=0.1. An empty value unsets it."),
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one under runs/.")]
RealSites = Annotated[Path | None, typer.Option(metavar="DIR", help="Ask the real sites of this coordinator.")]
Best = Annotated[bool, typer.Option("--best", help="Take the best round's model, not the last.")]
Site = Annotated[str | None, typer.Option(metavar="NAME", help="Take this site's adapted or personal model.")]
ChangedCode = Annotated[
    bool, typer.Option("--accept-changed-code", help="Use the weights although the task's code has changed.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def overrides(sets: list[str] | None) -> dict[str, Any]:
    """Turn the `--set KEY=VALUE` arguments into the `overrides` of the Python functions."""
    from umbel.common.config.overrides import parse_assignments

    return parse_assignments(sets or [])
