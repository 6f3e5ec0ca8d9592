"""The commands for a real federation."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

import typer

import umbel
from umbel.cli.display import ConsoleHandler, progress, show_result, show_table
from umbel.cli.display import out as console
from umbel.cli.options import Experiment, Json, Out, Sets, overrides

app = typer.Typer()

Coordinator = Annotated[Path, typer.Argument(metavar="[DIR]", help="The coordinator's folder.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Plain text, with no TLS and no authentication.")]
HERE = Path()


@app.command()
def demo(experiment: Experiment = None, sets: Sets = None, out: Out = None) -> None:
    """Run an experiment over a real SuperLink and real SuperNodes on this machine."""
    with progress() as show:
        result = umbel.demo(experiment, overrides=overrides(sets), out=out, on_round=show)
    show_result(result)


@app.command()
def provision(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The federation's folder.")],
    address: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Where sites reach the coordinator.")
    ] = None,
    site: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A site to add.")] = None,
    revoke: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A site to shut out.")] = None,
    pooled: Annotated[
        bool, typer.Option("--pooled", help="For a trial: site-0, site-1, ... share one data set.")
    ] = False,
    identity: Annotated[
        list[str] | None, typer.Option(metavar="NAME=KEY", help="For the roster: what `umbel site --identity` printed.")
    ] = None,
    transport: Annotated[
        str | None, typer.Option(metavar="grpc|https", help="How sites connect. Default: as the installed Flower does.")
    ] = None,
) -> None:
    """Write keys and settings for a coordinator and its sites, or add and revoke sites."""
    done = umbel.provision(
        folder,
        address=address,
        sites=site or [],
        revoke=revoke or [],
        pooled=pooled,
        identities=identity or [],
        transport=transport,
    )
    for line in done:
        console.print(line)


@app.command()
def serve(
    folder: Coordinator = HERE,
    insecure: Insecure = False,
    metrics: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Answer Prometheus here. Default host: loopback.")
    ] = None,
) -> None:
    """Run the coordinator: its SuperLink, and the runs that are submitted to it."""
    ConsoleHandler.dated = True
    with contextlib.suppress(KeyboardInterrupt):  # the normal way to stop a service
        umbel.serve(folder, insecure=insecure, metrics=metrics)


@app.command()
def site(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The site's folder, or its site.toml.")] = HERE,
    check: Annotated[bool, typer.Option("--check", help="Check the data, the policy and the connection.")] = False,
    experiment: Annotated[str | None, typer.Option(metavar="RECIPE|FILE", help="With --check: try this one.")] = None,
    insecure: Insecure = False,
    adapt: Annotated[bool, typer.Option("--adapt", help="Do the adaptation that the policy has put off.")] = False,
    identity: Annotated[bool, typer.Option("--identity", help="Print this site's public key, for the roster.")] = False,
    pending: Annotated[bool, typer.Option("--pending", help="Show the runs that await approval.")] = False,
    approve: Annotated[str | None, typer.Option(metavar="ID", help="Approve a run that --pending shows.")] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Delete the state of ended runs. Ledgers stay.")] = False,
    approved: Annotated[bool, typer.Option("--approved", help="Show the approved studies.")] = False,
    unapprove: Annotated[str | None, typer.Option(metavar="ID", help="Take back an approval.")] = None,
    leave: Annotated[bool, typer.Option("--leave", help="Leave the federation, and send nothing more.")] = False,
) -> None:
    """Run a site."""
    once = {"check": check, "adapt": adapt, "identity": identity, "pending": pending, "prune": prune}
    once |= {"approved": approved, "leave": leave}
    ConsoleHandler.dated = is_service = not (any(once.values()) or approve is not None or unapprove is not None)
    with contextlib.suppress(KeyboardInterrupt) if is_service else contextlib.nullcontext():
        umbel.site(folder, experiment=experiment, insecure=insecure, approve=approve, unapprove=unapprove, **once)


@app.command()
def submit(
    experiment: Experiment = None,
    coordinator: Annotated[Path, typer.Option(metavar="DIR", help="The coordinator's folder.")] = HERE,
    resume: Annotated[Path | None, typer.Option(metavar="DIR", help="A run folder to go on with.")] = None,
    sets: Sets = None,
    out: Out = None,
) -> None:
    """Start or resume a run on the real sites, and follow it. Ctrl-C stops the run."""
    with progress() as show:
        result = umbel.submit(
            experiment, coordinator=coordinator, overrides=overrides(sets), out=out, resume=resume, on_round=show
        )
    show_result(result)


@app.command()
def status(folder: Coordinator = HERE, as_json: Json = False) -> None:
    """Show the coordinator's sites and runs."""
    found = umbel.status(folder)
    if as_json:
        print(json.dumps(found))
        return
    for title, rows in found.items():
        show_table(title, rows)
