"""The server's side of `umbel adapt`: it collects each site's adaptation scores, and writes their summary."""

import json
import logging
import math
import shutil
import statistics
import typing
from pathlib import Path
from typing import Any

from umbel.common.config.catalog import import_from
from umbel.common.config.schema import Method
from umbel.common.errors import RunError, UsageError
from umbel.common.model.layout import Weights, digest
from umbel.common.round import Contribution
from umbel.common.storage.files import safe_name, write_atomic
from umbel.common.storage.run_status import Record
from umbel.common.storage.state import State
from umbel.common.wire.frames import MAX_TEXT, Status, printable
from umbel.queries.adapt import Adapt
from umbel.queries.interface import query_of
from umbel.reports import write_report
from umbel.server.assessment import rejoin
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.sites.downlink import WholeModel
from umbel.server.sites.exchange import LATE
from umbel.server.sites.recorder import Event, log_event
from umbel.tasks.context import build_task
from umbel.tasks.scoring import direction
from umbel.transport.base import Transport

logger = logging.getLogger(__name__)

METHODS = ("alone", "global", *typing.get_args(Method), "chosen")
_TOO_SMALL = "it is too small to split into training, validation and test data"


def adaptable(run: RunFolder) -> State:
    """Return a run's checkpoint for `umbel adapt`, or raise `UsageError` if it has no global model or held-out data."""
    import_from(run.config().import_path)
    if (query := query_of(run.config())) and query.own_models:
        raise UsageError("This run's query has no global model that sites could adapt.", code="no-global-model")
    if (solver := build_task(run.config()).build_solver()) and not solver.has_gradients:
        raise UsageError(
            f"Adaptation trains a model on by gradient descent, and one from {solver.title} has no gradients. "
            "`umbel compare` shows how each site does alone.",
            code="no-gradients",
        )
    if not run.config().clients.holdout:
        raise UsageError(
            "Adaptation is scored on data that the sites kept out of training, and this run kept none. "
            "Run it again with --set clients.holdout=0.2.",
            code="nothing-held-out",
        )
    if (checkpoint := run.checkpoint()) is None:
        raise UsageError(f"{run.path} has no model yet. Go on with {run.resuming()}.", code="no-model-yet")
    return checkpoint


def adapt_sites(run: RunFolder, evaluator: CentralEvaluator, transport: Transport) -> None:
    """Ask each site to adapt the run's model, and write the results into the run folder.

    Sites that have answered this same request are not asked again. The caller holds the folder's lock.
    """
    with run.job("adapt"):
        checkpoint = adaptable(run)
        if "distil" in evaluator.config.adapt.methods and not evaluator.context.task.has_logits():
            logger.info("The method distil is left out, since it needs the task's method `logits`.")
        answers, failed = _ask(run, evaluator, transport, checkpoint)
        _publish(run, evaluator, checkpoint["round"], answers | failed)
        if failed:
            site, answer = next(iter(failed.items()))
            raise RunError(
                f"{len(failed)} site(s) didn't adapt. {site}: {answer['note']}. Run it again to ask only those.",
                code="sites-did-not-adapt",
            )


class _StoredAnswers(dict[str, Record]):
    """Collects the sites' answers to one adaptation request as files in `folder`, so that a rerun skips those sites."""

    def __init__(self, folder: Path) -> None:
        for other in set(folder.parent.glob("*")) - {folder}:  # a site keeps only the model of its last request
            shutil.rmtree(other)
        stored = (json.loads(path.read_bytes()) for path in folder.glob("*.json"))
        super().__init__({each["site"]: each for each in stored})
        self._folder = folder

    def add(self, contribution: Contribution) -> None:
        (site,) = contribution.sites
        self[site] = answer = {"site": site, **_read(contribution)}
        write_atomic(self._folder / f"{safe_name(site)}.json", json.dumps(answer).encode())
        logger.info("%s: %s", site, answer.get("note") or answer["chosen"])


def _ask(
    run: RunFolder, evaluator: CentralEvaluator, transport: Transport, checkpoint: State
) -> tuple[dict[str, Record], dict[str, Record]]:
    """Ask the sites to adapt the trained model to their own data, and return two dicts of adaptation.json entries.

    The first has the sites that answered or have too little data, and the second those that failed.
    """
    config = evaluator.config
    small: dict[str, Record] = {}
    failed: dict[str, Record] = {}

    def notify(event: Event) -> None:
        log_event(event)
        if event.kind in ("skipped", "refused", "revoked"):
            (small if event.kind == "skipped" else failed)[event.site] = {"note": event.detail}

    federation, members = rejoin(run, evaluator, checkpoint, transport, notify)
    federation.asker.deadline = config.adapt.deadline
    model = WholeModel(evaluator.components, Weights(**checkpoint["weights"]), federation.roster.accepted)
    query = Adapt(checkpoint["round"], config.adapt, model)
    answers = _StoredAnswers(run.adaptation_path / digest([query.body]).hex())
    unasked = [member for member in federation.audience(members)[0] if member.name not in answers]
    outcome = federation.ask(query, unasked, into=answers)
    for site, reason in outcome.missing.items():
        if site in outcome.replies and outcome.replies[site].status is Status.NO_DATA:
            small[site] = {"note": _TOO_SMALL}
        else:
            failed[site] = {"note": "it missed adapt.deadline" if reason == LATE else reason}
    failed = {site: note for site, note in failed.items() if site not in answers}
    count = config.clients.taking_part
    if (absent := count - len(answers | small | failed)) > 0:
        failed["(not connected)"] = {"note": f"{absent} of {count} sites didn't connect within strategy.join_timeout"}
    return small | answers, failed


def _read(answer: Contribution) -> Record:
    """Turn a site's reply into its entry in adaptation.json: each adaptation method's score, or why it has none."""
    if not answer.metrics:
        return {"note": "its policy keeps the outcome at the site"}
    told = {name: answer.metrics.get(name, math.nan) for name in METHODS}
    scores = {name: float(f"{value:.6g}") for name, value in told.items() if math.isfinite(value)}
    if not scores:
        return {"note": "the task's headline metric is not finite on its test examples, as an AUROC of one class isn't"}
    chosen = printable(bytes(answer.parts["chosen"][:MAX_TEXT]).decode(errors="replace"))
    return {"scores": scores, "chosen": chosen, "test_examples": answer.examples}


def _publish(run: RunFolder, evaluator: CentralEvaluator, number: int, answers: dict[str, Record]) -> None:
    """Write adaptation.json and adaptation.csv from the sites' entries, and rebuild the run's report."""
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
