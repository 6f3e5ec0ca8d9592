"""Scoring a stored model at hospitals that have not trained it, simulated or real."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from umbel.api.arguments import Overrides, PathLike
from umbel.api.models import load_trained, unsplit, whole_test_data
from umbel.api.site_evaluation import changed_paths, submit_evaluation
from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError
from umbel.metrics.performance import read_performance
from umbel.server.assessment import Assessment, assessment_of
from umbel.server.folder import RunFolder
from umbel.server.scoring.external import require_external
from umbel.server.scoring.local import LocalScorer
from umbel.server.scoring.requests import EvaluationRequest, evaluation_folder
from umbel.tasks.labels import as_array

logger = logging.getLogger(__name__)


class ExternalResults(NamedTuple):
    """An external evaluation's `results`, and the `folder` that holds them."""

    folder: Path
    results: Assessment


def evaluate_externally(
    run: RunFolder,
    sites: Sequence[str] = (),
    *,
    overrides: Overrides = None,
    coordinator: PathLike | None = None,
    accept_changed_code: bool = False,
) -> ExternalResults:
    """Score a run's last model on all the examples of sites that have not trained it, with intervals.

    The results go into a new folder under the run's evaluations/. A task whose files have a fixed test split is scored
    on that split.

    Args:
        run: The run. To leave a site out, train it with `clients.sites` set to the others.
        sites: The external sites' names. With other data in `task.path`, none stands for all the sites in that data.
        overrides: Settings to change, such as `task.path`. Real sites take none.
        coordinator: The coordinator's folder, to ask real sites.
        accept_changed_code: As in `umbel.evaluate`.
    """
    sites = list(dict.fromkeys(sites))
    other_data = "task.path" in changed_paths(run, overrides)
    if not other_data:
        require_external(run, sites)
    name = "-".join(sites) or Path((overrides or {})["task.path"]).stem
    out = RunFolder(evaluation_folder(run, f"external-{name}"))
    if coordinator is not None:
        if overrides:
            raise UsageError("Real sites score the model with the run's settings. Drop --set.", code="bad-arguments")
        submit_evaluation(run, coordinator, EvaluationRequest(out=out.path, external=sites))
        return ExternalResults(out.path, Assessment(out.site_results(), read_performance(out.path)))
    if run.status().get("sites") == "real" and not other_data:
        raise UsageError(f"{run.path} was run on real sites. Give --coordinator DIR.", code="needs-coordinator")
    results = _simulated(run, sites, {**unsplit(run), **(overrides or {})}, accept_changed_code)
    results.store(out)
    return ExternalResults(out.path, results)


def _simulated(run: RunFolder, sites: Sequence[str], overrides: Overrides, accept_changed_code: bool) -> Assessment:
    """Score the model on the named sites' examples in the data that this machine holds."""
    evaluator = load_trained(run.path, overrides, False, None, accept_changed_code)
    context = evaluator.context
    data = whole_test_data(context)
    if data.sites is None and "task.path" not in changed_paths(run, overrides):
        raise UsageError(
            "The run's data names no sites. Give the external data with --set task.path=FILE.", code="no-site-names"
        )
    unnamed = sites[0] if sites else Path(context.task.path or "").stem
    owners = np.full(len(data), unnamed) if data.sites is None else as_array(data.sites).astype(str)
    known = np.unique(owners).tolist()
    if unknown := [site for site in sites if site not in known]:
        raise UsageError(f"The data has no site {unknown[0]!r}. {suggest(unknown[0], known[:50])}", code="unknown-site")
    sites = sorted(sites or known)
    if trained := sorted(run.trainers() & set(sites)):
        logger.warning(
            "The model was trained at %s. If this data has patients that it trained on, these results are too good.",
            ", ".join(trained),
            extra={"code": "site-has-trained"},
        )
    scorer = LocalScorer(context, data, evaluator.config.evaluate.batch_size)
    number = run.status().get("round", 0)
    performance = scorer.performance(np.flatnonzero(np.isin(owners, sites)), number)
    performance.sites = sites
    entries = {}
    for site in sites:
        own = np.flatnonzero(owners == site)
        metrics = performance.metrics if len(sites) == 1 else scorer.metrics(own)
        entries[site] = {"n": len(own), "metrics": {name: each.entry() for name, each in metrics.items()}}
    overall = {name: each.value for name, each in performance.metrics.items() if each.value is not None}
    return assessment_of(context.task, number, entries, overall, performance).as_external()
