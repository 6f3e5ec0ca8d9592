"""Each site's results for a finished model, with their intervals, and what they come to over all sites."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from umbel.common.config.schema import Config
from umbel.common.errors import RunError, UsageError
from umbel.common.model.layout import Weights
from umbel.common.storage.run_status import Record
from umbel.common.wire.clock import Clock, WallClock
from umbel.common.wire.frames import Action, Instruction, Reply, Status
from umbel.server.folder import RunFolder
from umbel.server.sites.accepted import Accepted
from umbel.server.sites.downlink import whole_model
from umbel.server.sites.exchange import Exchange, Member
from umbel.server.sites.recorder import Event, RoundRecorder, log_event
from umbel.server.sites.roster import Roster, audience
from umbel.strategies.scores import SiteScores
from umbel.tasks.base import Task
from umbel.tasks.context import ModelContext
from umbel.tasks.models import read_model
from umbel.tasks.scoring import direction

RESULTS_FORMAT = 1
_PREFIX = "test_"


def assess_stored(
    run: RunFolder, config: Config, context: ModelContext, grid: Grid, model: Path | None = None
) -> Record:
    """Have the sites join anew, and return their results for the run's last model, or for the file `model`."""
    if (checkpoint := run.checkpoint()) is None:
        raise UsageError(f"{run.path} has no model yet. Go on with {run.resuming()}.")
    weights = read_model(context, model, key="The model") if model else Weights(**checkpoint["weights"])
    absent: dict[str, str] = {}

    def notify(event: Event) -> None:
        log_event(event)
        if event.kind in ("skipped", "refused"):
            absent[event.site] = event.detail

    number = checkpoint["round"]
    count = config.clients.count
    roster = Roster(run.plan(config), context, RoundRecorder(notify))
    members = roster.gather(grid, number, expected=count, enough=count, timeout=config.strategy.join_timeout)
    if not members:
        raise RunError(f"No site has joined. {roster.last_problem}")
    members, unasked = audience(members, run.sole_trainer())
    asker = Assessment(config, context, roster.plan_digest, run.accepted(checkpoint), WallClock())
    return asker.results(grid, members, number, weights, absent | unasked)


class Assessment:
    """Asks the sites outside any round, so that it counts in no round's bytes or time."""

    def __init__(self, config: Config, context: ModelContext, plan: bytes, accepted: Accepted, clock: Clock) -> None:
        self._config = config
        self._context = context
        self._plan = plan
        self._accepted = accepted
        self._clock = clock

    def results(
        self, grid: Grid, members: Sequence[Member], number: int, weights: Weights, absent: Mapping[str, str]
    ) -> Record:
        """Return the contents of sites.json. `absent` has the sites that can't be asked, each with the reason."""
        layout = self._context.layout
        weights = Weights(layout.rounded(weights.vector), weights.buffers)
        body = whole_model(layout, weights)
        model = layout.digest(weights)
        exchange = Exchange(RoundRecorder(), self._clock, deadline=self._config.strategy.deadline)
        for member in members:
            exchange.ask(
                member, Instruction(Action.ASSESS, self._plan, number, model, self._accepted.token(member.name)), body
            )
        replies = {call.site: reply for call, reply in map(exchange.read, exchange.collect(grid))}
        scores = SiteScores({site: reply for site, reply in replies.items() if reply.status is Status.OK})
        notes = {
            member.name: _why_not(replies.get(member.name)) for member in members if member.name not in scores.replies
        }
        sites = {site: {"note": note} for site, note in {**absent, **notes}.items()} | _by_site(scores)
        return {
            "format": RESULTS_FORMAT,
            "round": number,
            "figure": self._context.task.headline,
            "unheard": max(0, self._config.clients.count - len(sites)),
            "sites": dict(sorted(sites.items())),
            "summary": _summary(sites, scores, self._context.task),
        }


def _why_not(reply: Reply | None) -> str:
    if reply is None:
        return "it didn't answer in time"
    return "it has no test examples" if reply.status is Status.NO_DATA else reply.reason or "it has lost the run's plan"


def _by_site(scores: SiteScores) -> dict[str, Record]:
    causes = {(site, name): cause for site, name, cause in scores.undefined()}
    sites: dict[str, Record] = {}
    for site, reply in scores.replies.items():
        details = scores.details[site]
        metrics: dict[str, Record] = {}
        for name, value in reply.metrics.items():
            if (site, name) in causes:
                metrics[name] = {"value": None, "undefined": causes[site, name]}
            else:
                interval = dict(zip(("low", "high"), details.intervals.get(name, ()), strict=False))
                metrics[name] = {key: float(f"{each:.6g}") for key, each in {"value": value, **interval}.items()}
        own = {name.removeprefix(_PREFIX): each for name, each in metrics.items() if name.startswith(_PREFIX)}
        sites[site] = {"n": details.test_examples, "metrics": own} if own else {"note": "it has no test examples"}
    return sites


def _summary(sites: Mapping[str, Record], scores: SiteScores, task: Task) -> dict[str, Record]:
    scored = {site: own for site, own in sites.items() if "metrics" in own}
    overall = scores.overall()
    summary = {}
    for name in dict.fromkeys(name for own in scored.values() for name in own["metrics"]):
        values = {site: own["metrics"].get(name, {}).get("value") for site, own in scored.items()}
        defined = {site: value for site, value in values.items() if value is not None}
        found: dict[str, Any] = {"sites": len(defined), "undefined_at": sorted(values.keys() - defined.keys())}
        if defined:
            sign = direction(task, name)
            worst = min(defined, key=lambda site: sign * defined[site])
            found |= {
                "unweighted_mean": statistics.fmean(defined.values()),
                "worst_site": worst,
                "worst": defined[worst],
            }
            if all(sizes := [scored[site]["n"] for site in defined]):
                found["weighted_mean"] = statistics.fmean(defined.values(), sizes)
        if math.isfinite(overall.get(_PREFIX + name, math.nan)):
            found["overall"] = overall[_PREFIX + name]
        summary[name] = found
    return summary
