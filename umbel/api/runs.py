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
from umbel.simulation.engines import engine_ready, open_transport
from umbel.simulation.observers import CompressionProbe, observer_taps, observers_of
from umbel.simulation.timed import TimedTransport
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
    """Run an experiment with simulated sites, and return its `Result`.

    An exception in the task or in another of the user's classes stops the run, and is the cause of a `RunError`.

    Args:
        config: A recipe's name, the path of a TOML file, or a mapping with the same keys. Unset: the default recipe.
        overrides: Settings to change, under dotted keys as `--set` has them, such as `{"train.lr": 0.1}`.
        out: The folder for the run, which must be empty or new. Unset: a new folder under runs/.
        on_round: Called with each round's line of metrics.jsonl and the number of rounds planned. It can raise
            `StopEarly` to end the run as finished.

    Example:
        result = umbel.simulate("digits", overrides={"rounds": 5, "clients.count": 4}, out="runs/first")
        print(result.metrics[-1]["test_accuracy"])
    """
    with as_run_error():
        experiment = load_experiment(config, overrides).for_simulation()
        sites = experiment.simulated_sites()
        observers_of(experiment.config)  # so that a wrong name is refused before there is a run folder
    with engine_ready(experiment.config):
        with as_run_error():
            run, evaluator = new_run(experiment, out, trial=try_out)
            experiment.show_data(run.path / "checkpoint" / SHEET_NAME)
            if evaluator.context.privacy.publishes("mix") and not experiment.config.clients.on_demand:
                run.write_mix(experiment.mix())
        with run.locked():
            return _simulate(run, experiment, sites, evaluator, on_round)


@showing_cause()
def resume(folder: PathLike, *, overrides: Overrides = None, on_round: OnRound | None = None) -> Result:
    """Continue an interrupted simulation from its last checkpoint, or lengthen a finished one. Return its `Result`.

    Args:
        folder: The run's folder, or its `Result`.
        overrides: Settings to change, such as `{"rounds": 50}`. A change that would have altered the finished
            rounds, such as another model, is refused.
        on_round: As in `simulate`.

    Example:
        umbel.resume("runs/first", overrides={"rounds": 8})  # three more rounds
    """
    run = RunFolder.open(Path(folder))
    if run.status().get("sites") == "real":
        raise UsageError(f"{folder} was run on real sites. Go on with {run.resuming()}.", code="wrong-kind-of-run")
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
    with run.interruptible(), open_transport(experiment, evaluator.context, sites, run.sites_path) as engine:
        transport = TimedTransport(engine, experiment.config, sites) if experiment.config.timed else engine
        callbacks = [CompressionProbe(engine.probe)]
        coordinator = Coordinator(run, evaluator, transport, callbacks=callbacks, observers=observer_taps)
        run.write_config(experiment.config)
        try:
            coordinator.run(on_round=on_round)
        except KeyboardInterrupt:
            logger.warning("Interrupted. %s goes on from the last finished round.", run.resuming())
            raise
    return result_of(run)
