"""Refusing a task whose `score` returns a metric that is no mean over examples, such as R² or an AUROC.

Umbel averages what `score` returns over the batches and the sites, which gives such a metric a wrong value.
"""

import logging
import math
import re

import numpy as np

from umbel.common.errors import Unsupported
from umbel.experiment import Experiment
from umbel.tasks import Task
from umbel.tasks.context import ModelContext
from umbel.tasks.evaluation import evaluate

logger = logging.getLogger(__name__)

# Only these names are tried. A mean over tokens, or a metric with random draws, also varies a little with the batches.
_OF_WHOLE_SETS = re.compile(
    r"(.*_)?(r2|r_squared|auc|auroc|auprc|f1|precision|recall|sensitivity|specificity|mcc|kappa|pearson|spearman"
    r"|correlation|c_index|balanced_accuracy)(_.*)?",
    re.IGNORECASE,
)
_EXAMPLES = 24


def require_mean_scores(experiment: Experiment, context: ModelContext) -> None:
    """Raise `Unsupported` if the same examples get another value of such a metric in other batches.

    A metric of such a name may well be a mean, as the F1 of each answer is, and then it passes.
    """
    kind = type(context.task)
    if kind.score is Task.score or kind.evaluate is not Task.evaluate:
        return
    try:
        data = experiment.training_data()
        spread = np.unique(np.linspace(0, len(data) - 1, _EXAMPLES).astype(np.int64))
        size = min(_EXAMPLES, experiment.config.evaluate.batch_size)
        whole = evaluate(context, data, spread, batch_size=size)
        if not (names := list(filter(_OF_WHOLE_SETS.fullmatch, whole))):
            return
        in_parts = evaluate(context, data, spread, batch_size=size // 3 + 1)
    except Exception:  # the first evaluation will report it
        logger.debug("The trial of the task's scores failed.", exc_info=True)
        return
    for name in names:
        if math.isfinite(whole[name]) and not math.isclose(whole[name], in_parts[name], rel_tol=1e-2, abs_tol=1e-4):
            raise Unsupported(
                f"{kind.__name__}.score returns {name!r}, which is no mean over examples: the same examples give "
                f"{whole[name]:.3g} or {in_parts[name]:.3g}, depending on the batch size. Compute it with metric_sums "
                "and metrics_from_sums, or from all the predictions in evaluate. docs/metrics.md shows both.",
                code="score-is-no-mean",
            )
