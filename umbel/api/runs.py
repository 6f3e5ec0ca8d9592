"""Simulating and resuming."""

import logging
from collections.abc import Mapping
from pathlib import Path

from umbel.api.arguments import Overrides, PathLike
from umbel.api.result import OnRound, Result, result_of
from umbel.common.errors import UsageError
from umbel.experiment import Experiment, Source, load_experiment
from umbel.server.evaluator import CentralEvaluator, new_run
from umbel.server.folder import RunFolder
from umbel.server.loop import Coordinator
from umbel.server.resuming import resumed_experiment
from umbel.simulation.engines import engine_ready, open_grid

logger = logging.getLogger(__name__)


def simulate(
    config: Source = None,
    *,
    overrides: Overrides = None,
    out: PathLike | None = None,
    on_round: OnRound | None = None,
) -> Result:
    """Run an experiment: a recipe's name, a TOML file or a mapping. `overrides` has dotted keys, as `--set` does.

    `on_round(figures, rounds)` gets each round's line of metrics.jsonl, and the number of rounds planned.
    """
    experiment = load_experiment(config, overrides)
    sites = experiment.simulated_sites()
    with engine_ready(experiment.config):
        run, evaluator = new_run(experiment, out)
        with run.locked():
            return _simulate(run, experiment, sites, evaluator, on_round)


def resume(folder: PathLike, *, overrides: Overrides = None, on_round: OnRound | None = None) -> Result:
    """Go on with a simulation from its last checkpoint."""
    run = RunFolder.open(Path(folder))
    if run.status().get("sites") == "real":
        raise UsageError(f"{folder} was run on real sites. Go on with {run.resuming()}.")
    with run.locked():
        experiment = resumed_experiment(run, overrides)
        sites = experiment.simulated_sites()
        evaluator = CentralEvaluator(experiment)
        with engine_ready(experiment.config):
            return _simulate(run, experiment, sites, evaluator, on_round)


def _simulate(
    run: RunFolder,
    experiment: Experiment,
    sites: Mapping[str, int],
    evaluator: CentralEvaluator,
    on_round: OnRound | None,
) -> Result:
    with open_grid(experiment, evaluator.context, sites, run.sites_path) as grid:
        coordinator = Coordinator(run, evaluator, clock=grid.clock)
        run.write_config(experiment.config)
        try:
            coordinator.run(grid, on_round=on_round, probe=grid.probe.metrics)
        except KeyboardInterrupt:
            logger.warning("Interrupted. %s goes on from the last finished round.", run.resuming())
            raise
    return result_of(run)
