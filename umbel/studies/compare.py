"""`umbel compare`: a study of one experiment trained federated, at each site alone, and on the pooled data."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from umbel.api.arguments import Overrides, PathLike
from umbel.api.differences import model_differences
from umbel.api.result import OnRound
from umbel.api.site_evaluation import simulated_site_results
from umbel.common.config.schema import Config
from umbel.common.errors import RunError, UsageError
from umbel.common.storage.files import csv_text, safe_name, write_atomic
from umbel.common.storage.run_status import Record
from umbel.compatibility import hides_site_models
from umbel.experiment import Source
from umbel.reports.scores.baselines import RIDGE_PENALTY, baseline_table, write_baselines
from umbel.studies.jobs import Job
from umbel.studies.runner import open_runner
from umbel.studies.unrecorded import require_same_comparison
from umbel.studies.validation import cross_validate, leave_sites_out

logger = logging.getLogger(__name__)

MAX_COMPARED_SITES = 100


def compare(
    config: Source,
    *,
    out: PathLike,
    overrides: Overrides = None,
    coordinator: PathLike | None = None,
    leave_one_out: bool = False,
    folds: int | None = None,
    on_round: OnRound | None = None,
) -> dict[str, Any]:
    """Show what federating gains: train federated, at each site alone and pooled, and test each model at every site.

    The result has `federated`, `alone` (by site) and `pooled`, each in the form of sites.json. Real sites, and
    experiments with `clients.holdout` or `clients.sites`, have no `pooled`. The table goes into comparison.csv and
    comparison.html. Under `difference`, each model but the federated one has the federated model's metrics minus its
    own, with paired 95% intervals.

    With `leave_one_out` or `folds` it validates the federated model instead. The result then has each test set's
    metrics under `tests`, and their `mean`. The files are named leave-one-out or cross-validation.

    Args:
        config: The experiment: a recipe's name, a TOML file or a mapping.
        out: The comparison's folder. Give the same folder again to go on, as with `study`.
        overrides: Settings to change, under dotted keys as `--set` has them, such as `{"train.lr": 0.1}`.
        coordinator: The coordinator's folder, to train at the real sites. Without it the sites are simulated.
        leave_one_out: Train without each site in turn, and test on all that site's examples.
        folds: Cross-validate a table's model in so many folds of patients. Real sites take 2, 5 or 10.
        on_round: Called after each round with that round's line of metrics.jsonl and the number of rounds planned.

    Example:
        found = umbel.compare("heart", overrides={"task.path": "heart.csv"}, out="compared")
        print(found["federated"]["summary"], list(found["alone"]))
    """
    root = Path(out).resolve()
    real_sites = None if coordinator is None else Path(coordinator)
    whole = Job(root, config, dict(overrides or {}), real_sites, tolerated=(RunError,))
    if leave_one_out and folds is not None:
        raise UsageError("Give --leave-one-out or --folds, not both.", code="bad-arguments")
    if leave_one_out:
        return leave_sites_out(whole, on_round)
    if folds is not None:
        return cross_validate(whole, folds, on_round)
    changes = {**whole.changes, "evaluate.sites": True}
    federated = Job(root / "federated", config, changes, real_sites, tolerated=())
    if hides_site_models(federated.asked):
        raise UsageError(
            "A comparison shows each site's own model. Run it in sync, without privacy or secure aggregation.",
            code="comparison-needs-own-models",
        )
    with open_runner(root, on_round) as runner:
        require_same_comparison(root, federated.asked)
        runner.run([federated])
        found = {"federated": _results(federated), "alone": {}}
        resolved = federated.run.config()  # it has the shared preprocessing, so the sites aren't asked for that again
        alone = _jobs_alone(federated, resolved, list(found["federated"]["sites"]))
        runner.run(list(alone.values()))
        ridges = {site: _with_ridge(job) for site, job in alone.items() if _needs_ridge(job)}
        runner.run(list(ridges.values()))
        for site, job in (alone | ridges).items():
            found["alone"][site] = _results(job) | _difference(federated, job, job.path)
            if site in ridges and job.is_done():
                found["alone"][site]["ridge"] = alone[site].failure()["failed"]
        if resolved.clients.holdout:
            logger.warning("There is no pooled row: with clients.holdout, one site would hold out other examples.")
        elif resolved.clients.sites:
            logger.warning("There is no pooled row: it would train on the sites that clients.sites leaves out.")
        elif resolved.clients.held_out:
            logger.warning("There is no pooled row: it would train on the held-out users.")
        elif real_sites is None:
            changes = {"clients.count": 1, "evaluate.sites": False, "evaluate.every": 0}
            pooled = Job(root / "pooled", resolved.table(), changes, tolerated=())
            runner.run([pooled])
            found["pooled"] = simulated_site_results(federated.run, None, pooled.run.model_path) | _unsound(pooled)
            found["pooled"] |= _difference(federated, pooled, pooled.run.model_path)  # its run has other sites
        header, rows = baseline_table(found)
        write_atomic(root / "comparison.csv", csv_text([header, *rows]).encode())
        write_atomic(root / "comparison.json", json.dumps(found, indent=2).encode())
        write_baselines(found, root / "comparison.html")
    return found


def _jobs_alone(federated: Job, resolved: Config, sites: list[str]) -> dict[str, Job]:
    """Return, by site, a baseline run that trains on that site's data alone, with the federated run's full settings."""
    if len(sites) > MAX_COMPARED_SITES:
        raise UsageError(
            f"A comparison trains each site alone, so it takes at most {MAX_COMPARED_SITES} sites.",
            code="too-many-sites",
        )
    if hides_site_models(resolved):  # real sites can turn secure aggregation on when the run starts
        raise UsageError(
            "The sites demand secure aggregation, so none sends a model of its own to compare. The federated run is "
            f"in {federated.path}.",
            code="comparison-needs-own-models",
        )
    return {
        site: Job(
            federated.path.with_name("alone") / safe_name(site),
            resolved.table(),
            {"strategy.only_site": site, "strategy.quorum": None, "evaluate.every": 0},
            federated.coordinator,
            tolerated=(RunError,),
        )
        for site in sites
    }


def _needs_ridge(job: Job) -> bool:
    """Return whether a simulated site's own rows have no plain regression, as is common with its fewer patients."""
    return not job.is_done() and "no_fit" in job.failure() and job.asked.task.options.get("solver") == "newton"


def _with_ridge(job: Job) -> Job:
    """Return the same run with a mild penalty, as a site on its own would add. Without one its row would be empty."""
    path = job.path.parent.with_name("alone-with-ridge") / job.path.name
    return replace(job, path=path, changes={**job.changes, "task.penalty": RIDGE_PENALTY})


def _results(job: Job) -> Record:
    """Return a run's test scores at each site, or under `failed` the reason why it produced no model."""
    results = job.run.site_results() if job.is_done() else job.failure()
    return results | _unsound(job)


def _difference(federated: Job, other: Job, model: Path) -> Record:
    """Return the federated model's metrics less another's, or under `no_difference` why they can't be paired.

    `model` is the other run's folder or its model's file. The answer is kept, so that the sites are asked only once.
    """
    if not other.is_done():
        return {}
    federated_id = federated.run.status().get("id")
    stored = other.origin().get("difference", {})
    if stored.get("from") != federated_id or not stored:
        try:
            found = model_differences(federated.run, model, sites=True, coordinator=federated.coordinator)
        except (RunError, UsageError) as error:
            return {"no_difference": str(error)}
        stored = {"from": federated_id, "found": found.model_dump(mode="json", exclude={"thresholds"})}
        other.note(difference=stored)
    return {"difference": stored["found"]}


def _unsound(job: Job) -> Record:
    """Return {"unsound": reasons} if a run forced incompatible settings with `simulation.allow_unsound`, or else {}."""
    reasons = job.run.status().get("unsound")
    return {"unsound": reasons} if reasons else {}
