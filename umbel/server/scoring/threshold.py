"""Picking a decision threshold on validation data, and finding the one that a run has picked."""

import logging
from typing import TYPE_CHECKING

from umbel.common.model.layout import Weights
from umbel.metrics import as_scores
from umbel.metrics.classification import binary_histogram
from umbel.metrics.curves import youden_threshold
from umbel.metrics.terms import as_arrays
from umbel.queries.evaluate import Evaluate
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.sites.downlink import WholeModel
from umbel.server.sites.scores import score_at_sites
from umbel.tasks.base import Task
from umbel.tasks.scored import ScoredTask

if TYPE_CHECKING:
    from umbel.strategies.base import BaseStrategy

logger = logging.getLogger(__name__)


def pick_threshold(
    evaluator: CentralEvaluator, strategy: "BaseStrategy", number: int, weights: Weights
) -> dict[str, float]:
    """Pick the threshold of round `number`'s model if the task picks one, and return it as an entry of metrics.jsonl.

    It comes from the server's validation data, or else from the sites' summed histograms of theirs. The sites are asked
    with no threshold, so that they never count their patients at two thresholds of one model.
    """
    task = evaluator.context.task
    if not (isinstance(task, ScoredTask) and task.picks_threshold):
        return {}
    task.use_picked_threshold(None)
    if evaluator.has_split("val"):
        sums = as_scores(evaluator.scores("val", weights)).sums()
    else:
        federation = strategy.federation
        members, _ = federation.audience(federation.gather_after_rounds(number))
        whole = WholeModel(federation.components, weights, federation.roster.accepted)
        model = strategy.learner.scored_model(number, whole)
        sums = score_at_sites(federation, Evaluate, number, model, members).sums("val")
    histogram = binary_histogram(as_arrays(sums))
    if histogram is None or (threshold := youden_threshold(histogram)) is None:
        logger.warning(
            "No threshold can be picked in round %d: the validation data that was scored lacks a class, or its scores "
            "are all alike. Hold out more, or set task.threshold to a number.",
            number,
            extra={"code": "no-threshold"},
        )
        return {}
    task.use_picked_threshold(threshold)
    return {"threshold": threshold}


def restore_threshold(run: RunFolder, task: Task, number: int | None) -> bool:
    """Give the task the threshold that was picked in round `number`. Return False if it needs one and there is none."""
    if not (isinstance(task, ScoredTask) and task.picks_threshold):
        return True
    task.use_picked_threshold(run.picked_threshold(number))
    return task.threshold_in_use() is not None
