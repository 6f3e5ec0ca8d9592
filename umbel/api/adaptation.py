"""Personalising a finished model at each site."""

from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.common.errors import UsageError
from umbel.server.adaptation import adapt_sites, adaptable
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.resuming import resumed_experiment
from umbel.simulation.engines import engine_ready, open_grid


def adapt(folder: PathLike, *, overrides: Overrides = None, coordinator: PathLike | None = None) -> dict[str, Any]:
    """Adapt a run's last model at every site, and return the summary. A run on real sites needs its `coordinator`."""
    run = RunFolder.open(Path(folder))
    if (run.status().get("sites") == "real") != (coordinator is not None):
        remedy = (
            "is a simulation. Drop --coordinator" if coordinator else "was run on real sites. Give --coordinator DIR"
        )
        raise UsageError(f"{folder} {remedy}.")
    with run.locked():
        adaptable(run)
        experiment = resumed_experiment(run, overrides)
        evaluator = CentralEvaluator(experiment)
        run.write_config(experiment.config)
        if coordinator is None:
            sites = experiment.simulated_sites()
            with (
                engine_ready(experiment.config),
                open_grid(experiment, evaluator.context, sites, run.sites_path, rounds=False) as grid,
            ):
                adapt_sites(run, evaluator, grid)
    if coordinator is not None:
        from umbel.deployment.coordinator import CoordinatorFolder
        from umbel.deployment.submission import submit_run

        submit_run(CoordinatorFolder(Path(coordinator)), run, job="adapt")
    return run.adaptation()
