"""Scoring a stored model on the test examples of each site, simulated or real."""

import math
from pathlib import Path

from umbel.api.arguments import Overrides, PathLike
from umbel.api.changed_code import require_same_model
from umbel.common.errors import RunError, UsageError, as_run_error
from umbel.common.storage.run_status import Record
from umbel.reports import write_report
from umbel.server.assessment import assess_stored
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.resuming import resumed_experiment
from umbel.simulation.engines import engine_ready, open_transport


def evaluate_at_sites(
    run: RunFolder, overrides: Overrides, coordinator: PathLike | None, accept_changed_code: bool
) -> dict[str, float]:
    """Have each site score the run's last model, store the results in the run, and return each metric's summary.

    The arguments are those of `umbel.evaluate`. Real sites are asked if there is a `coordinator`.
    """
    if coordinator is not None:
        from umbel.deployment.coordinator import CoordinatorFolder
        from umbel.deployment.submission import submit_run

        with run.locked():
            run.write_config(resumed_experiment(run, overrides).config)
        submit_run(CoordinatorFolder(Path(coordinator)), run, job="assess")
    elif run.status().get("sites") == "real":
        raise UsageError(f"{run.path} was run on real sites. Give --coordinator DIR.", code="needs-coordinator")
    else:
        run.write_site_results(simulated_site_results(run, overrides, accept_changed_code=accept_changed_code))
    write_report(run, run.config(), run.status())
    summary = run.site_results()["summary"]
    if not summary:
        raise RunError(f"No site gave scores. {run.path / 'sites.csv'} says why.", code="no-scores")
    found = {}
    for name, own in summary.items():
        if "overall" in own:
            found[f"site_test_{name}"] = own["overall"]
        else:  # the metric doesn't add up, or is undefined
            found[f"site_test_mean_{name}"] = own.get("weighted_mean", own.get("unweighted_mean", math.nan))
    return found


def simulated_site_results(
    run: RunFolder, overrides: Overrides, model: Path | None = None, *, accept_changed_code: bool = False
) -> Record:
    """Evaluate a model on each simulated site's test data, and return the results as the run's sites.json holds them.

    The weights come from the file `model`, or by default from the run's own last round.
    """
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
            return assess_stored(run, evaluator, transport, model)
