"""Showing and saving how an experiment splits its data among simulated sites."""

from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.api.runs import showing_cause
from umbel.common.errors import UsageError, as_run_error
from umbel.experiment import Source, load_experiment
from umbel.tasks.splits.given_partition import SERVER, write_partition


@showing_cause()
def partition(
    config: Source = None, *, overrides: Overrides = None, out: PathLike | None = None
) -> dict[str, dict[str, Any]]:
    """Show how an experiment splits its data among simulated sites, without training.

    The result has an entry for each site, with its number of `examples` and its count of each of the `classes`.

    Args:
        config: The experiment: a recipe's name, a TOML file or a mapping. None is the recipe `digits`.
        overrides: Settings to change, under dotted keys as `--set` has them, such as `{"train.lr": 0.1}`.
        out: A new CSV file to save the partition in. `clients.partition = "file"` loads such a file.

    Example:
        sites = umbel.partition("digits", overrides={"clients.partition": "dirichlet", "clients.alpha": 0.1})
        print(sites["site-0"]["examples"], sites["site-0"]["classes"])
    """
    if out is not None and (Path(out).suffix.lower() != ".csv" or Path(out).exists()):
        raise UsageError(f"--out {out}: name a new file that ends in .csv.", code="bad-out")
    with as_run_error():
        experiment = load_experiment(config, overrides).for_simulation()
        experiment.simulated_sites()
        if out is not None:
            shares = {**experiment.partition.sites, SERVER: experiment.partition.validation}
            write_partition(Path(out), shares, len(experiment.training_data()))
        return experiment.mix()
