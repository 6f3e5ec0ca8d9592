"""Scoring a run's model: on the server's data, at its sites, at external sites, or against another model."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from umbel.api.arguments import Overrides, PathLike
from umbel.api.differences import model_differences
from umbel.api.external import evaluate_externally
from umbel.api.models import load_trained, whole_test_data
from umbel.api.site_evaluation import changed_paths, evaluate_at_sites
from umbel.common.errors import RunError, UsageError
from umbel.common.storage.run_status import Record
from umbel.metrics.differences import Differences
from umbel.metrics.performance import Decision
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.tasks import evaluation
from umbel.tasks.scored import decision_of


class Evaluated(NamedTuple):
    """What `umbel.evaluate` returns, with the further results that the command prints.

    Attributes:
        metrics: The metrics by name.
        threshold: The decision threshold, if the model has two classes and no stored result names it.
        folder: The folder with the sites.json and the performance.json that the evaluation has written, if any.
        differences: The comparison with another model, if one was asked for.
    """

    metrics: dict[str, float]
    threshold: Decision | None = None
    folder: Path | None = None
    differences: Differences | None = None


def evaluate(
    folder: PathLike,
    *,
    overrides: Overrides = None,
    best: bool = False,
    site: str | None = None,
    sites: bool = False,
    external: str | Sequence[str] = (),
    against: PathLike | None = None,
    coordinator: PathLike | None = None,
    accept_changed_code: bool = False,
) -> dict[str, float]:
    """Score a run's model on the task's test split, and return the metrics by name, such as `test_loss`.

    If the data has no test split, all its examples are scored. The model is not changed.
    A run's test users are scored too, as `user_test_*`.

    Args:
        folder: The run's folder, or its `Result`.
        overrides: Settings to change, under dotted keys. `{"task.path": DIR}` scores other data.
        best: Take the best round's model instead of the last round's.
        site: Take the adapted or personal model of the simulated site with this name.
        sites: Have each simulated site score the last model on its own test examples. Each site's results go into the
            run's sites.json, and their summaries are returned as `site_test_*`. With other data in `task.path`, all its
            sites are scored as `external` ones.
        external: The names of sites that have not trained the model, to score it on all their examples. The results go
            into a new folder under the run's evaluations/, and are returned as `external_*`, with `_low` and `_high`.
        against: Another run with the same test patients, or a model file. This model's metrics minus the other's
            are returned as `difference_*`, with a paired 95% interval in `_low` and `_high`, and a `_p_value`.
        coordinator: The coordinator's folder, to ask the real sites.
        accept_changed_code: Use the weights even if your task's code has changed since training in a way that may
            change the model's results. By default that raises a `UsageError`.

    Example:
        print(umbel.evaluate("runs/first", best=True)["test_accuracy"])
    """
    return evaluated(
        folder,
        overrides=overrides,
        best=best,
        site=site,
        sites=sites,
        external=external,
        against=against,
        coordinator=coordinator,
        accept_changed_code=accept_changed_code,
    ).metrics


def evaluated(
    folder: PathLike,
    *,
    overrides: Overrides,
    best: bool,
    site: str | None,
    sites: bool,
    external: str | Sequence[str],
    against: PathLike | None,
    coordinator: PathLike | None,
    accept_changed_code: bool,
) -> Evaluated:
    """Do what the arguments of `umbel.evaluate` ask for."""
    run = RunFolder.open(Path(folder))
    if not (sites or external or against is not None or coordinator is not None):
        evaluator = load_trained(folder, overrides, best, site, accept_changed_code)
        return _scored_here(run, evaluator, overrides)
    if best or site:
        raise UsageError("This scores the run's last model. Drop --best and --site.", code="bad-arguments")
    if against is not None:
        if external:
            raise UsageError(
                "Give --against or --external, not both. --set task.path=FILE compares the models on other data.",
                code="bad-arguments",
            )
        found = model_differences(
            run,
            against,
            overrides=overrides,
            sites=sites,
            coordinator=coordinator,
            accept_changed_code=accept_changed_code,
        )
        entries = {name: each.model_dump() | {"value": each.difference} for name, each in found.metrics.items()}
        return Evaluated(_with_intervals("difference", entries), differences=found)
    if external or (coordinator is None and "task.path" in changed_paths(run, overrides)):
        names = [external] if isinstance(external, str) and external else list(external)
        out, results = evaluate_externally(
            run, names, overrides=overrides, coordinator=coordinator, accept_changed_code=accept_changed_code
        )
        return Evaluated(_external_metrics(results.sites, out), folder=out)
    out = evaluate_at_sites(run, overrides, coordinator, accept_changed_code)
    return Evaluated(_summaries("site_test", RunFolder(out).site_results(), out), folder=out)


def _scored_here(run: RunFolder, evaluator: CentralEvaluator, overrides: Overrides) -> Evaluated:
    """Score the model that `evaluator` holds on the task's test split, and on the run's test users if it has any."""
    context = evaluator.context
    on_demand = evaluator.config.clients.on_demand
    of_users = {}
    if evaluator.users and (on_demand or not changed_paths(run, overrides)):  # other pooled data is scored whole
        of_users = evaluator.users.score(["test"])
    if (of_users or on_demand) and not context.load("test"):
        if not of_users:
            problem = "The run has no clients.test_users, and its task has no test split. Have `load` return one."
            raise UsageError(problem, code="no-test-data")
        return Evaluated(of_users)
    scores = evaluation.evaluate(context, whole_test_data(context), batch_size=evaluator.config.evaluate.batch_size)
    return Evaluated(evaluation.prefixed("test", scores) | of_users, decision_of(context.task, scores))


def _external_metrics(results: Record, folder: Path) -> dict[str, float]:
    """Return the external sites' pooled metrics with intervals, or else those of the only site that has told any."""
    scored = [own for own in results["sites"].values() if "metrics" in own]
    if overall := results.get("overall") or (scored[0] if len(scored) == 1 else None):
        return _with_intervals("external", overall["metrics"])
    return _summaries("external", results, folder)


def _with_intervals(prefix: str, entries: Record) -> dict[str, float]:
    """Return each metric's value as PREFIX_NAME, and what it has of an interval and a p-value under longer names."""
    found = {}
    for name, entry in entries.items():
        found[f"{prefix}_{name}"] = math.nan if entry["value"] is None else entry["value"]
        found |= {
            f"{prefix}_{name}_{key}": entry[key] for key in ("low", "high", "p_value") if entry.get(key) is not None
        }
    return found


def _summaries(prefix: str, results: Record, folder: Path) -> dict[str, float]:
    """Return each metric of a sites.json over all the examples, or else as a mean over the sites."""
    if not results["summary"]:
        raise RunError(f"No site gave scores. {folder / 'sites.csv'} says why.", code="no-scores")
    found = {}
    for name, own in results["summary"].items():
        if "overall" in own:
            found[f"{prefix}_{name}"] = own["overall"]
        else:  # the metric doesn't add up, or is undefined
            found[f"{prefix}_mean_{name}"] = own.get("weighted_mean", own.get("unweighted_mean", math.nan))
    return found
