"""Scoring a finished model on examples that this process holds: the server's test split, or a simulation's other data.

No least sizes apply, since whoever runs this can read the examples themselves.
"""

from dataclasses import dataclass

import numpy as np
import torch

from umbel.common.model.layout import Weights
from umbel.metrics import Scores, as_scores, intervals_of, patients_of
from umbel.metrics.differences import Differences, paired_differences, paired_spreads
from umbel.metrics.performance import Metric, Performance, Subgroup, metrics_of, performance_of
from umbel.metrics.scores import CLUSTERS
from umbel.server.evaluator import CentralEvaluator
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.tasks.evaluation import evaluate
from umbel.tasks.scored import ScoredTask, codes_of, decision_of, levels_of
from umbel.tasks.splits.partition import Indices


@dataclass(frozen=True)
class LocalScorer:
    """Scores the model that `context` holds on examples of `data`, which is one of that context's splits."""

    context: ModelContext
    data: Data
    batch_size: int

    def scores(self, indices: Indices) -> Scores:
        return as_scores(evaluate(self.context, self.data, indices, batch_size=self.batch_size))

    def metrics(self, indices: Indices) -> dict[str, Metric]:
        """Return the metrics of these examples, with intervals."""
        scores = self.scores(indices)
        return metrics_of(scores, intervals_of(scores, self.scores, self.data, indices))

    def performance(self, indices: Indices, number: int, scores: Scores | None = None) -> Performance:
        """Return all the results of round `number`'s model on these examples. `scores` saves evaluating them again."""
        scores = scores or self.scores(indices)
        intervals = intervals_of(scores, self.scores, self.data, indices)
        patients = {CLUSTERS: torch.tensor(patients_of(self.data, indices).max() + 1)}
        found = performance_of(scores, intervals, scores.sums(), patients, number)
        found.n = len(indices)
        found.threshold = decision_of(self.context.task, scores)
        for column, levels in levels_of(self.context.task).items():
            codes = codes_of(self.context, self.data, column)[indices]
            for place, level in enumerate(levels):
                if len(own := indices[codes == place]):
                    found.subgroups.append(Subgroup(column=column, level=level, n=len(own), metrics=self.metrics(own)))
        return found


def central_performance(evaluator: CentralEvaluator, number: int, weights: Weights) -> Performance | None:
    """Return the results of the last model on the server's test split, for a table or any model of two classes.

    Other tasks get None, since their intervals may take further passes over the test data, which would slow a run down.
    """
    if not evaluator.has_split("test"):
        return None
    context = evaluator.context
    if not (isinstance(context.task, ScoredTask) or decision_of(context.task, evaluator.last_test_scores)):
        return None
    scores = as_scores(evaluator.scores("test", weights))
    data = context.load("test")
    assert data is not None
    return LocalScorer(context, data, evaluator.config.evaluate.batch_size).performance(
        np.arange(len(data)), number, scores
    )


def local_differences(first: LocalScorer, second: LocalScorer) -> Differences:
    """Return the differences between two models on all their data, which has the same examples in the same order."""
    indices = np.arange(len(first.data))
    scores = first.scores(indices), second.scores(indices)
    pooled = scores[0].sums(), scores[1].sums()
    spreads = paired_spreads(scores, (first.scores, second.scores), pooled, indices, patients_of(first.data, indices))
    found = paired_differences(pooled, spreads, exact=scores)
    found.thresholds = decision_of(first.context.task, scores[0]), decision_of(second.context.task, scores[1])
    return found
