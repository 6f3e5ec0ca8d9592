"""The final evaluation: each site's results for a finished model, and those of all the sites' examples together."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from umbel import assembly
from umbel.common.errors import RunError, UsageError
from umbel.common.model.layout import Weights
from umbel.common.round import Member
from umbel.common.storage.run_status import Record
from umbel.common.storage.state import State
from umbel.metrics import example_count
from umbel.privacy.budget import Budget
from umbel.privacy.secure_sum.log import SumLog
from umbel.queries.evaluate import Assess
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.sites.downlink import WholeModel
from umbel.server.sites.federation import Federation
from umbel.server.sites.recorder import Event, RoundRecorder, log_event
from umbel.server.sites.scores import SiteScores, score_at_sites
from umbel.strategies.learners.base import ServerLearner
from umbel.tasks.base import Task
from umbel.tasks.models import read_model
from umbel.tasks.scoring import direction
from umbel.transport.base import Transport

RESULTS_FORMAT = 1
_PREFIX = "test_"
_IDEALS = {"calibration_intercept": 0.0, "calibration_slope": 1.0}  # neither more nor less of these is better
_TOO_FEW = "it has too few test patients, or of one outcome, for its policy.min_cell_size, so it tells no own scores"


def rejoin(
    run: RunFolder,
    evaluator: CentralEvaluator,
    checkpoint: State,
    transport: Transport,
    notify: Callable[[Event], None],
) -> tuple[Federation, list[Member]]:
    """Reconnect a stored run's sites to evaluate or adapt its model. Return the federation and the sites in it."""
    config = evaluator.config
    weights = Weights(**checkpoint["weights"]).to(evaluator.context.device)
    federation = assembly.open_federation(
        config,
        run.plan(config),
        evaluator.components,
        weights,
        transport,
        RoundRecorder(notify),
        sums=SumLog(run),
        budget=Budget(),
    )
    federation.roster.accepted = run.accepted(checkpoint)
    federation.trainers = run.trainers()
    return federation, federation.gather_after_rounds(checkpoint["round"], timeout=config.strategy.join_timeout)


def assess_stored(
    run: RunFolder, evaluator: CentralEvaluator, transport: Transport, model: Path | None = None
) -> Record:
    """Have a stored run's sites score its last model, or the weights in the file `model`, for sites.json."""
    if (checkpoint := run.checkpoint()) is None:
        raise UsageError(f"{run.path} has no model yet. Go on with {run.resuming()}.", code="no-model")
    weights = read_model(evaluator.context, model, key="The model") if model else Weights(**checkpoint["weights"])
    absent: dict[str, str] = {}

    def notify(event: Event) -> None:
        log_event(event)
        if event.kind in ("skipped", "refused"):
            absent[event.site] = event.detail

    federation, members = rejoin(run, evaluator, checkpoint, transport, notify)
    if not members:
        raise RunError(f"No site has joined. {federation.roster.last_problem}", code="sites-missing")
    learner = assembly.server_learner(federation)
    learner.restore(checkpoint["strategy"])
    return final_results(federation, learner, members, checkpoint["round"], weights, absent)


def final_results(
    federation: Federation,
    learner: ServerLearner,
    members: Sequence[Member],
    number: int,
    weights: Weights,
    absent: Mapping[str, str] = {},
) -> Record:
    """Have the sites score the `weights` of round `number`, and return the contents of sites.json.

    `absent` has the sites that have not joined, each with the reason.
    """
    task = federation.components.context.task
    members, unasked = federation.audience(members)
    model = learner.scored_model(number, WholeModel(federation.components, weights, federation.roster.accepted))
    scores = score_at_sites(federation, Assess, number, model, members)
    sites = {site: {"note": note} for site, note in {**absent, **unasked, **scores.missing}.items()} | _by_site(scores)
    results = {
        "format": RESULTS_FORMAT,
        "round": number,
        "figure": task.headline,
        "unheard": max(0, federation.config.clients.taking_part - len(sites)),
        "sites": dict(sorted(sites.items())),
        "summary": _summary(sites, scores, task),
    }
    if covered := scores.covered("test"):
        pooled = scores.pooled("test")
        metrics = {
            name: _entry(pooled[name], pooled.causes.get(name, ""), scores.intervals.get(name)) for name in pooled
        }
        results["overall"] = {"sites": covered, "n": example_count(scores.sums("test")), "metrics": metrics}
    return results


def _entry(value: float, cause: str, interval: Sequence[float] | None) -> Record:
    """Return a metric as sites.json has it: its value and any interval, or why it is undefined."""
    if not math.isfinite(value):
        return {"value": None, "undefined": cause or "the task gave no finite number"}
    numbers = {"value": value, **dict(zip(("low", "high"), interval or (), strict=False))}
    return {key: float(f"{each:.6g}") for key, each in numbers.items()}


def _by_site(scores: SiteScores) -> dict[str, Record]:
    """Return each answering site's entry in sites.json: its test metrics and count, or a note on why it has none."""
    causes = {(site, name): cause for site, name, cause in scores.undefined()}
    sites: dict[str, Record] = {}
    for site, metrics in scores.metrics.items():
        intervals = scores.details[site].intervals
        own = {
            name.removeprefix(_PREFIX): _entry(value, causes.get((site, name), ""), intervals.get(name))
            for name, value in metrics.items()
            if name.startswith(_PREFIX)
        }
        if own:
            sites[site] = {"n": scores.counts[site].get("test"), "metrics": own}
        else:
            sites[site] = {"note": _TOO_FEW if "test" in scores.offered[site] else "it has no test examples"}
    return sites


def _summary(sites: Mapping[str, Record], scores: SiteScores, task: Task) -> dict[str, Record]:
    """Return for each test metric its value over all the examples, its means over the sites, and the worst site."""
    scored = {site: own for site, own in sites.items() if "metrics" in own}
    combined = scores.combined()
    summary = {}
    for name in dict.fromkeys([*(name for own in scored.values() for name in own["metrics"]), *scores.pooled("test")]):
        values = {site: own["metrics"].get(name, {}).get("value") for site, own in scored.items()}
        defined = {site: value for site, value in values.items() if value is not None}
        found: dict[str, Any] = {"sites": len(defined), "undefined_at": sorted(values.keys() - defined.keys())}
        if defined:
            sign = direction(task, name)
            ideal = _IDEALS.get(name)
            merits = {site: sign * value if ideal is None else -abs(value - ideal) for site, value in defined.items()}
            worst = min(merits, key=merits.__getitem__)
            mean = statistics.fmean(defined.values())
            found |= {"unweighted_mean": mean, "worst_site": worst, "worst": defined[worst]}
            if all(sizes := [scored[site]["n"] for site in defined]):
                found["weighted_mean"] = statistics.fmean(defined.values(), sizes)
        if _PREFIX + name in combined:
            found["overall"] = combined[_PREFIX + name]
        summary[name] = found
    return summary
