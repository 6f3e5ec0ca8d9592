"""Scoring a stored model on the test examples of each site, simulated or real."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from umbel.api.arguments import Overrides, PathLike
from umbel.api.changed_code import require_same_model
from umbel.common.config.overrides import dotted, is_path_key
from umbel.common.errors import UsageError, as_run_error
from umbel.common.storage.run_status import Record
from umbel.reports import write_report
from umbel.server.assessment import assess_stored
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.resuming import resumed_experiment
from umbel.server.scoring.requests import EvaluationRequest, evaluation_folder
from umbel.simulation.engines import engine_ready, open_transport
from umbel.transport.base import Transport


def evaluate_at_sites(
    run: RunFolder, overrides: Overrides, coordinator: PathLike | None, accept_changed_code: bool
) -> Path:
    """Have each site score the run's last model, store the results, and return the folder that holds them.

    The arguments are those of `umbel.evaluate`. Real sites are asked if there is a `coordinator`. The folder is the
    run's own, unless the overrides name another file for a simulation's data or its partition.
    """
    if coordinator is not None:
        from umbel.deployment.coordinator import CoordinatorFolder
        from umbel.deployment.submission import submit_run

        with run.locked():
            run.write_config(resumed_experiment(run, overrides).config)
        submit_run(CoordinatorFolder(Path(coordinator)), run, job="assess")
    else:
        with simulated_sites(run, overrides, accept_changed_code) as (evaluator, transport):
            results = assess_stored(run, evaluator, transport)
        if changed_paths(run, overrides):
            results.as_external().store(out := RunFolder(evaluation_folder(run, "other-files")))
            return out.path
        results.store(run)
    write_report(run, run.config(), run.status())
    return run.path


def simulated_site_results(
    run: RunFolder, overrides: Overrides, model: Path | None = None, *, accept_changed_code: bool = False
) -> Record:
    """Evaluate a model on each simulated site's test data, and return the results as the run's sites.json holds them.

    The weights come from the file `model`, or by default from the run's own last round.
    """
    with simulated_sites(run, overrides, accept_changed_code) as (evaluator, transport):
        return assess_stored(run, evaluator, transport, model).sites


@contextmanager
def simulated_sites(
    run: RunFolder, overrides: Overrides, accept_changed_code: bool
) -> Iterator[tuple[CentralEvaluator, Transport]]:
    """Start a stored simulation's sites in order to score models, and yield the server's model and the transport."""
    if run.status().get("sites") == "real":
        raise UsageError(f"{run.path} was run on real sites. Give --coordinator DIR.", code="needs-coordinator")
    with run.locked(), as_run_error():
        experiment = resumed_experiment(run, {**(overrides or {}), "evaluate.sites": True})
        evaluator = CentralEvaluator(experiment)
        context = evaluator.context
        if not accept_changed_code:
            require_same_model(run, context, overrides)
        sites = experiment.simulated_sites()
        with (
            engine_ready(experiment.config),
            open_transport(experiment, context, sites, run.sites_path, rounds=False) as transport,
        ):
            yield evaluator, transport


def submit_evaluation(run: RunFolder, coordinator: PathLike, request: EvaluationRequest) -> None:
    """Queue an evaluation at a coordinator's real sites, and wait until its results are in `request.out`."""
    from umbel.deployment.coordinator import CoordinatorFolder
    from umbel.deployment.submission import submit_run

    folder = CoordinatorFolder(Path(coordinator))
    if all(entry.folder != run.path for entry in folder.queue.entries()):  # or `submit_run` refuses it
        request.write(run)
    submit_run(folder, run, job="evaluate")


def changed_paths(run: RunFolder, overrides: Overrides) -> list[str]:
    """Return the keys of the overrides that name other data files than the run was trained with."""
    stored = dotted(run.config().table())
    return [
        key
        for key, value in (overrides or {}).items()
        if value and key.startswith(("task.", "clients.")) and is_path_key(key.rpartition(".")[2])
        if "pretrained" not in key and str(Path(value).resolve()) != stored.get(key)
    ]
