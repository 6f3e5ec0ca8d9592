"""Looking at and saving how an experiment deals its data to sites."""

from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.api.runs import showing_cause
from umbel.common.errors import UsageError, as_run_error
from umbel.experiment import Source, load_experiment
from umbel.tasks.given_partition import SERVER, write_partition


@showing_cause()
def partition(
    config: Source = None, *, overrides: Overrides = None, out: PathLike | None = None
) -> dict[str, dict[str, Any]]:
    """Return each simulated site's number of `examples` and its count of each of the `classes`.

    `out` names a CSV file to save the partition in, which `clients.partition = "file"` loads.
    """
    if out is not None and (Path(out).suffix.lower() != ".csv" or Path(out).exists()):
        raise UsageError(f"--out {out}: name a new file that ends in .csv.")
    with as_run_error():
        experiment = load_experiment(config, overrides).for_simulation()
        experiment.simulated_sites()
        if out is not None:
            shares = {**experiment.partition.sites, SERVER: experiment.partition.validation}
            write_partition(Path(out), shares, len(experiment.training_data()))
        return experiment.mix()
