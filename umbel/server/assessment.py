"""The final evaluation: each site's results for a finished model, and those of all the sites' examples together."""

import logging
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from umbel import assembly
from umbel.common.errors import RunError
from umbel.common.model.layout import Weights
from umbel.common.round import Member
from umbel.common.storage.run_status import Record
from umbel.common.storage.state import State
from umbel.metrics.performance import Performance, metric_of, performance_of
from umbel.privacy.budget import Budget
from umbel.privacy.secure_sum.log import SumLog
from umbel.queries.evaluate import Assess
from umbel.reports.scores.performance import write_performance
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.scoring.subgroups import subgroups_at_sites
from umbel.server.scoring.threshold import restore_threshold
from umbel.server.sites.downlink import WholeModel
from umbel.server.sites.federation import Federation
from umbel.server.sites.recorder import Event, RoundRecorder, log_event
from umbel.server.sites.scores import SiteScores, score_at_sites
from umbel.strategies.learners.base import ServerLearner
from umbel.tasks.base import Task
from umbel.tasks.models import read_model
from umbel.tasks.scored import decision_of, levels_of
from umbel.tasks.scoring import direction
from umbel.transport.base import Transport

logger = logging.getLogger(__name__)

RESULTS_FORMAT = 1
_PREFIX = "test_"
_IDEALS = {"calibration_intercept": 0.0, "calibration_slope": 1.0}  # neither more nor less of these is better
_NO_SUMS = "it sent no sums, as when a class has too few patients there for its policy.min_cell_size"
_TOO_FEW = "it has too few test patients, or of one outcome, for its policy.min_cell_size, so it tells no own scores"


class Assessment(NamedTuple):
    """The results of a final evaluation.

    Attributes:
        sites: The contents of sites.json.
        performance: The results of all the sites' test examples together, if any site's sums have arrived.
    """

    sites: Record
    performance: Performance | None

    def as_external(self) -> "Assessment":
        """Return these results with the mark that they are of other data than the run's own."""
        performance = self.performance and self.performance.model_copy(update={"external": True})
        return Assessment(self.sites | {"external": True}, performance)

    def store(self, folder: RunFolder) -> None:
        if self.performance:
            write_performance(folder.path, self.performance)
        folder.write_site_results(self.sites)


def rejoin(
    run: RunFolder,
    evaluator: CentralEvaluator,
    checkpoint: State,
    transport: Transport,
    notify: Callable[[Event], None],
) -> tuple[Federation, Sequence[Member]]:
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
) -> Assessment:
    """Have a stored run's sites score its last model, or the weights in the file `model`, for sites.json."""
    checkpoint = run.trained_checkpoint()
    weights = read_model(evaluator.context, model, key="The model") if model else Weights(**checkpoint["weights"])
    if model is None:  # a threshold that was picked for the run's model doesn't suit another
        restore_threshold(run, evaluator.context.task, checkpoint["round"])
    absent = Absent()
    federation, members = rejoin(run, evaluator, checkpoint, transport, absent.note)
    return assess_members(federation, members, checkpoint, weights, absent)


class Absent(dict[str, str]):
    """The sites that have not joined an evaluation, each with the reason."""

    def note(self, event: Event) -> None:
        log_event(event)
        if event.kind in ("skipped", "refused", "revoked"):
            self[event.site] = event.detail


def assess_members(
    federation: Federation, members: Sequence[Member], checkpoint: State, weights: Weights, absent: Absent
) -> Assessment:
    """Have the sites that have joined after a run's end score the `weights`."""
    if not members:
        problem = federation.roster.why_absent() or "None has connected."
        raise RunError(f"No site has joined. {problem}", code="sites-missing")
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
) -> Assessment:
    """Have the sites score the `weights` of round `number`, each alone, all together and by subgroup.

    `absent` has the sites that have not joined, each with the reason.
    """
    task = federation.components.context.task
    members, unasked = federation.audience(members)
    model = learner.scored_model(number, WholeModel(federation.components, weights, federation.roster.accepted))
    scores = score_at_sites(federation, Assess, number, model, members)
    sites = {site: {"note": note} for site, note in {**absent, **unasked, **scores.missing}.items()} | _by_site(scores)
    performance = None
    if covered := scores.covered("test"):
        sums = scores.sums("test")
        performance = performance_of(scores.pooled("test"), scores.intervals, sums, scores.spreads, number)
        performance.sites = covered
        performance.left_out = {site: own.get("note", _NO_SUMS) for site, own in sites.items() if site not in covered}
        performance.threshold = decision_of(task, scores.pooled("test"))
        adding = [member for member in members if member.name in covered]
        performance.subgroups = subgroups_at_sites(federation, number, model, adding, scores)
    elif levels_of(task):
        logger.warning(
            "The sites give no metrics by subgroup, since no sums of their test examples have arrived.",
            extra={"code": "subgroups-unscored"},
        )
    combined = scores.combined()
    overall = {name.removeprefix(_PREFIX): value for name, value in combined.items() if name.startswith(_PREFIX)}
    unheard = max(0, federation.config.clients.taking_part - len(sites))
    return assessment_of(task, number, sites, overall, performance, unheard=unheard)


def assessment_of(
    task: Task,
    number: int,
    sites: Mapping[str, Record],
    overall: Mapping[str, float],
    performance: Performance | None,
    *,
    unheard: int = 0,
) -> Assessment:
    """Put each site's entry of sites.json together with the `overall` value of each metric and the pooled results."""
    summary = _summary(sites, overall, performance.metrics if performance else (), task)
    results = {
        "format": RESULTS_FORMAT,
        "round": number,
        "figure": task.headline,
        "unheard": unheard,
        "sites": dict(sorted(sites.items())),
        "summary": summary,
    }
    if threshold := decision_of(task, summary):
        results["threshold"] = threshold.model_dump()
    if performance:
        metrics = {name: each.entry() for name, each in performance.metrics.items()}
        results["overall"] = {"sites": performance.sites, "n": performance.n, "metrics": metrics}
    return Assessment(results, performance)


def _by_site(scores: SiteScores) -> dict[str, Record]:
    """Return each answering site's entry in sites.json: its test metrics and count, or a note on why it has none."""
    causes = {(site, name): cause for site, name, cause in scores.undefined()}
    sites: dict[str, Record] = {}
    for site, metrics in scores.metrics.items():
        intervals = scores.details[site].intervals
        own = {
            name.removeprefix(_PREFIX): metric_of(value, causes.get((site, name), ""), intervals.get(name)).entry()
            for name, value in metrics.items()
            if name.startswith(_PREFIX)
        }
        if own:
            sites[site] = {"n": scores.counts[site].get("test"), "metrics": own}
        else:
            sites[site] = {"note": _TOO_FEW if "test" in scores.offered[site] else "it has no test examples"}
    return sites


def _summary(
    sites: Mapping[str, Record], overall: Mapping[str, float], pooled: Iterable[str], task: Task
) -> dict[str, Record]:
    """Return for each test metric its value over all the examples, its means over the sites, and the worst site."""
    scored = {site: own for site, own in sites.items() if "metrics" in own}
    summary = {}
    for name in dict.fromkeys([*(name for own in scored.values() for name in own["metrics"]), *pooled]):
        values = {site: own["metrics"][name]["value"] for site, own in scored.items() if name in own["metrics"]}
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
        if name in overall:
            found["overall"] = overall[name]
        summary[name] = found
    return summary
