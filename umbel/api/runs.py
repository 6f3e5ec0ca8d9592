"""Simulating and resuming."""

import errno
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from umbel.api.arguments import Overrides, PathLike
from umbel.api.result import OnRound, Result, result_of
from umbel.common.errors import RunError, UmbelError, UsageError, as_run_error
from umbel.experiment import Experiment, Source, load_experiment
from umbel.server.evaluator import CentralEvaluator, new_run
from umbel.server.folder import RunFolder
from umbel.server.loop import Coordinator
from umbel.server.resuming import resumed_experiment
from umbel.simulation.engines import engine_ready, open_grid
from umbel.simulation.trial import try_out
from umbel.tasks.census import SHEET_NAME

logger = logging.getLogger(__name__)


@contextmanager
def showing_cause() -> Iterator[None]:
    """Log the traceback of the exception behind a `RunError`, unless it is Umbel's own or a full disk's."""
    try:
        yield
    except RunError as error:
        cause = error.__cause__
        of_disk = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
        if cause and not (of_disk or isinstance(cause, UmbelError)):
            logger.error("An exception has stopped the run.", exc_info=cause)
        raise


@showing_cause()
def simulate(
    config: Source = None,
    *,
    overrides: Overrides = None,
    out: PathLike | None = None,
    on_round: OnRound | None = None,
) -> Result:
    """Run an experiment: a recipe's name, a TOML file or a mapping. `overrides` has dotted keys, as `--set` does.

    `on_round(metrics, rounds)` gets each round's line of metrics.jsonl, and the number of rounds planned. A
    callback that raises `StopEarly` ends the run as finished. An exception in the task or another plug-in stops the
    run, and is the cause of a `RunError`.
    """
    with as_run_error():
        experiment = load_experiment(config, overrides).for_simulation()
        sites = experiment.simulated_sites()
    with engine_ready(experiment.config):
        with as_run_error():
            run, evaluator = new_run(experiment, out, trial=try_out)
            experiment.show_data(run.path / "checkpoint" / SHEET_NAME)
            if not (experiment.config.privacy.on or experiment.config.secure_aggregation.enabled):
                run.write_mix(experiment.mix())
        with run.locked():
            return _simulate(run, experiment, sites, evaluator, on_round)


@showing_cause()
def resume(folder: PathLike, *, overrides: Overrides = None, on_round: OnRound | None = None) -> Result:
    """Go on with a simulation from its last checkpoint."""
    run = RunFolder.open(Path(folder))
    if run.status().get("sites") == "real":
        raise UsageError(f"{folder} was run on real sites. Go on with {run.resuming()}.")
    with run.locked():
        run.roll_back(run.checkpoint())  # so that a damaged file shows before the data is read
        with as_run_error():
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
