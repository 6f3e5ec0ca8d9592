"""`umbel adapt` at the server: asking each site what joining gained it, and summing that up."""

import json
import logging
import math
import shutil
import statistics
import typing
from typing import Any

from flwr.serverapp import Grid

from umbel.common.config.schema import Method
from umbel.common.errors import RunError, UsageError
from umbel.common.model.layout import Weights, digest
from umbel.common.storage.files import safe_name, write_atomic
from umbel.common.storage.run_status import Record
from umbel.common.storage.state import State
from umbel.common.wire.binary import sized
from umbel.common.wire.clock import WallClock
from umbel.common.wire.frames import Action, Instruction, Reply, Status
from umbel.reports import write_report
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.sites.downlink import whole_model
from umbel.server.sites.exchange import Exchange
from umbel.server.sites.recorder import Event, RoundRecorder, log_event
from umbel.server.sites.roster import Roster, audience
from umbel.tasks.scoring import direction

logger = logging.getLogger(__name__)

METHODS = ("alone", "global", *typing.get_args(Method), "chosen")
_TOO_SMALL = "it is too small to split into training, validation and test data"


def adaptable(run: RunFolder) -> State:
    """Return the run's checkpoint, or raise `UsageError` if the run can't be adapted."""
    if not run.config().clients.holdout:
        raise UsageError(
            "Adaptation is scored on data that the sites kept out of training, and this run kept none. "
            "Run it again with --set clients.holdout=0.2."
        )
    if (checkpoint := run.checkpoint()) is None:
        raise UsageError(f"{run.path} has no model yet. Go on with {run.resuming()}.")
    return checkpoint


def adapt_sites(run: RunFolder, evaluator: CentralEvaluator, grid: Grid) -> None:
    """Ask each site to adapt the run's model, and write the results into the run folder.

    Sites that have answered this same request are not asked again. The caller holds the folder's lock.
    """
    with run.job("adapt"):
        checkpoint = adaptable(run)
        answers, failed = _ask(run, evaluator, grid, checkpoint)
        _publish(run, evaluator, checkpoint["round"], answers | failed)
        if failed:
            site, answer = next(iter(failed.items()))
            raise RunError(
                f"{len(failed)} site(s) didn't adapt. {site}: {answer['note']}. Run it again to ask only those."
            )


def _ask(
    run: RunFolder, evaluator: CentralEvaluator, grid: Grid, checkpoint: State
) -> tuple[dict[str, Record], dict[str, Record]]:
    config = evaluator.config
    layout = evaluator.context.layout
    weights = Weights(**checkpoint["weights"])
    number = checkpoint["round"]
    failed = dict[str, Record]()
    weights = Weights(layout.rounded(weights.vector), weights.buffers)
    body = sized(config.adapt.model_dump_json(exclude={"deadline"}).encode()) + whole_model(layout, weights)
    folder = run.sites_path.parent / "adaptation" / digest([body]).hex()
    for other in set(folder.parent.glob("*")) - {folder}:  # a site keeps only the model of its last request
        shutil.rmtree(other)
    answers = {each["site"]: each for each in (json.loads(path.read_bytes()) for path in folder.glob("*.json"))}
    small: dict[str, Record] = {}

    def notify(event: Event) -> None:
        log_event(event)
        if event.kind in ("skipped", "refused") and event.site not in answers:
            (small if event.kind == "skipped" else failed)[event.site] = {"note": event.detail}

    recorder = RoundRecorder(notify)
    count = config.clients.count
    roster = Roster(run.plan(config), evaluator.context, recorder)
    members = roster.gather(grid, number, expected=count, enough=count, timeout=config.strategy.join_timeout)
    members, _ = audience(members, run.sole_trainer())
    exchange = Exchange(recorder, WallClock(), deadline=config.adapt.deadline)
    accepted = run.accepted(checkpoint)
    model = layout.digest(weights)
    for member in members:
        if member.name not in answers:
            token = accepted.token(member.name)
            exchange.ask(member, Instruction(Action.ADAPT, roster.plan_digest, number, model, token), body)
    while ended := exchange.next(grid):
        call, message = ended
        reply = exchange.read(message)[1] if message else Reply.problem(Status.FAILED, "it missed adapt.deadline")
        if reply.status in (Status.OK, Status.NO_DATA):
            answers[call.site] = answer = {"site": call.site, **_read(reply)}
            write_atomic(folder / f"{safe_name(call.site)}.json", json.dumps(answer).encode())
            logger.info("%d/%d  %s: %s", len(answers), len(members), call.site, answer.get("note") or answer["chosen"])
        else:
            failed[call.site] = {"note": reply.reason or "it has lost the run's plan"}
    if (absent := count - len(answers | small | failed)) > 0:
        failed["(not connected)"] = {"note": f"{absent} of {count} sites didn't connect within strategy.join_timeout"}
    return answers | small, failed


def _read(reply: Reply) -> Record:
    if reply.status is Status.NO_DATA:
        return {"note": _TOO_SMALL}
    scores = {
        name: float(f"{reply.metrics[name]:.6g}")
        for name in METHODS
        if math.isfinite(reply.metrics.get(name, math.nan))
    }
    if not scores:
        return {"note": "its policy keeps the outcome at the site"}
    return {"scores": scores, "chosen": reply.reason, "test_examples": reply.examples}


def _publish(run: RunFolder, evaluator: CentralEvaluator, number: int, answers: dict[str, Record]) -> None:
    task = evaluator.context.task
    sites = {site: {key: value for key, value in answers[site].items() if key != "site"} for site in sorted(answers)}
    scores = {site: answer["scores"] for site, answer in sites.items() if "scores" in answer}
    sign = direction(task, task.headline)

    def share_better_alone(method: str) -> float | None:
        both = [own for own in scores.values() if "alone" in own and method in own]
        return statistics.mean(float(sign * own["alone"] > sign * own[method]) for own in both) if both else None

    columns = {method: [own[method] for own in scores.values() if method in own] for method in METHODS}
    summary: dict[str, Any] = {
        "format": 1,
        "round": number,
        "figure": task.headline,
        "means": {method: statistics.mean(values) for method, values in columns.items() if values},
        "better_alone_before": share_better_alone("global"),
        "better_alone_after": share_better_alone("chosen"),
        "sites": sites,
    }
    run.write_adaptation(summary, [(site, *pair) for site, own in scores.items() for pair in own.items()])
    write_report(run, evaluator.config, run.status())
