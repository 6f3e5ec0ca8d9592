"""Scoring a stored model at hospitals that have not trained it, simulated or real."""

import shlex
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
from umbel.tasks.splits.labels import as_array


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
        sites: The external sites' names. With other data in `task.path`, none stands for all the sites in that data,
            and is refused if one of them has trained the model. Name such a site if its examples there are new.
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
    if not sites:
        _require_new_sites(run, known)
    sites = sorted(sites or known)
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


def _require_new_sites(run: RunFolder, sites: Sequence[str]) -> None:
    """Refuse other data from a site that has trained the model, since a later export usually repeats the old rows."""
    if trained := sorted(run.trainers().intersection(sites)):
        example = " ".join(f"--external {shlex.quote(site)}" for site in trained[:2])
        raise UsageError(
            f"The model was trained at {trained[0]!r}, which is also a site in this data. Any patient that it trained "
            "on would make the results too good. Name the sites to score with --external. If a site that has trained "
            f"has only new patients in this data, you may name it too, as in {example}.",
            code="site-has-trained",
        )
