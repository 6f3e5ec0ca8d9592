"""The commands for running and using experiments."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import umbel
from umbel.cli.display import out, progress, show_adaptation, show_result, show_rows
from umbel.cli.options import Best, ChangedCode, Experiment, Folder, Json, Out, RealSites, Sets, Site, overrides
from umbel.common.preload import preload

app = typer.Typer()


@app.command()
def simulate(experiment: Experiment = None, sets: Sets = None, out: Out = None) -> None:
    """Run an experiment with simulated sites."""
    preload("umbel.api.runs")
    with progress() as show:
        result = umbel.simulate(experiment, overrides=overrides(sets), out=out, on_round=show)
    show_result(result)


@app.command()
def resume(folder: Folder, sets: Sets = None) -> None:
    """Go on from a run's last checkpoint. --set rounds=N makes it longer."""
    preload("umbel.api.runs")
    with progress() as show:
        result = umbel.resume(folder, overrides=overrides(sets), on_round=show)
    show_result(result)


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None) -> None:
    """List the built-in recipes, or print one to start your own from."""
    from umbel.common.config.recipes import recipe_path

    if name:
        print(recipe_path(name).read_text(encoding="utf-8"), end="")
        return
    known = umbel.recipes()
    width = max(map(len, known))
    for recipe, text in known.items():
        out.print(f"{recipe:<{width}}  {text.splitlines()[0].removeprefix('# ')}")


@app.command()
def evaluate(
    folder: Folder,
    sets: Sets = None,
    best: Best = False,
    site: Site = None,
    accept_changed_code: ChangedCode = False,
    sites: Annotated[bool, typer.Option("--sites", help="Have each simulated site score it.")] = False,
    external: Annotated[
        list[str] | None, typer.Option(metavar="SITE", help="Score it on all the data of a site that didn't train it.")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Another run, for the differences with paired intervals.")
    ] = None,
    coordinator: RealSites = None,
    as_json: Json = False,
) -> None:
    """Score a run's model. --set task.path=DIR scores other data."""
    from umbel.api.evaluation import evaluated
    from umbel.cli.performance import show_differences, show_stored

    where: dict[str, Any] = {"sites": sites, "external": external or (), "against": against, "coordinator": coordinator}
    which: dict[str, Any] = {"best": best, "site": site, "accept_changed_code": accept_changed_code}
    found = evaluated(folder, overrides=overrides(sets), **which, **where)
    if as_json:
        _show(found.metrics, as_json)
    elif found.differences:
        show_differences(found.differences)
    elif found.folder:
        if found.folder == folder.resolve():
            show_rows(found.metrics)
        show_stored(found.folder)
        show_rows({"results": found.folder})
    else:
        show_rows(found.metrics)
        if found.threshold:
            out.print(found.threshold.sentence())


@app.command()
def predict(
    folder: Folder,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A file, or a folder of them.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="An empty folder. Default: predictions/.")] = None,
    sets: Sets = None,
    best: Best = False,
    site: Site = None,
    accept_changed_code: ChangedCode = False,
) -> None:
    """Apply a run's model to new data, and list the files written."""
    which: dict[str, Any] = {"best": best, "site": site, "accept_changed_code": accept_changed_code}
    print(*umbel.predict(folder, source, out=out, overrides=overrides(sets), **which), sep="\n")


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="An empty folder. Default: export/.")] = None,
    merged: Annotated[bool, typer.Option("--merged", help="Fold the LoRA adapters into the weights.")] = False,
    sets: Sets = None,
    best: Best = False,
    site: Site = None,
    accept_changed_code: ChangedCode = False,
) -> None:
    """Write a run's model so that it loads without the run folder."""
    which: dict[str, Any] = {"best": best, "site": site, "accept_changed_code": accept_changed_code}
    print(umbel.export(folder, out=out, merged=merged, overrides=overrides(sets), **which))


@app.command()
def adapt(
    folder: Folder,
    sets: Sets = None,
    coordinator: Annotated[Path | None, typer.Option(metavar="DIR", help="For a run on real sites.")] = None,
    as_json: Json = False,
) -> None:
    """Personalise the model at each site, and show what joining gained it."""
    summary = umbel.adapt(folder, overrides=overrides(sets), coordinator=coordinator)
    if as_json:
        print(json.dumps(summary))
    else:
        show_adaptation(summary, folder)


@app.command()
def privacy(
    rounds: Annotated[int, typer.Option(help="The number of rounds.")],
    sample_rate: Annotated[float | None, typer.Option(help="The chance that a unit is in a round or a step.")] = None,
    delta: Annotated[float, typer.Option(help="Well under one over the number of units.")] = 1e-5,
    noise_multiplier: Annotated[float | None, typer.Option(help="Give this to get epsilon.")] = None,
    epsilon: Annotated[float | None, typer.Option(help="Give this to get the noise multiplier.")] = None,
    accountant: Annotated[Literal["pld", "rdp"], typer.Option(help="pld is tighter.")] = "pld",
    steps: Annotated[int, typer.Option(help="Example level: the steps in a round.")] = 1,
    noise: Annotated[
        Literal["independent", "distributed", "correlated"], typer.Option(help="As privacy.noise.")
    ] = "independent",
    separation: Annotated[int | None, typer.Option(help="Correlated: least rounds between a site's turns.")] = None,
    participations: Annotated[int | None, typer.Option(help="Correlated: a site's most turns.")] = None,
    noise_cohort: Annotated[int | None, typer.Option(help="The sites in a round of an imagined deployment.")] = None,
    population: Annotated[int | None, typer.Option(help="The sites from which that cohort is sampled.")] = None,
    as_json: Json = False,
) -> None:
    """Work out epsilon from the noise, or the noise from epsilon."""
    metrics = umbel.privacy(
        sample_rate=sample_rate,
        rounds=rounds,
        delta=delta,
        noise_multiplier=noise_multiplier,
        epsilon=epsilon,
        accountant=accountant,
        steps=steps,
        noise=noise,
        separation=separation,
        participations=participations,
        noise_cohort=noise_cohort,
        population=population,
    )
    _show(metrics, as_json)


def _show(metrics: Mapping[str, Any], as_json: bool) -> None:
    """Print values by name, as aligned rows or as JSON. JSON has null for a number that is not finite."""
    if not as_json:
        show_rows(metrics)
        return
    broken = {name: None for name, value in metrics.items() if isinstance(value, float) and not math.isfinite(value)}
    print(json.dumps({**metrics, **broken}))
