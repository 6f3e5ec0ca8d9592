"""A site's scores of a model, as far as its policy lets them leave."""

import math
from collections.abc import Mapping
from functools import partial

from umbel.client.policy import least_sizes
from umbel.client.policy.admission import Disclosure
from umbel.common.failures import Failure
from umbel.common.wire.frames import Reply, Status
from umbel.metrics.scores import Scores
from umbel.metrics.site_scores import ScoreDetails, intervals_of, patients_of
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.tasks.partition import Indices


class Scorer:
    """Scores the resident model on some of a site's examples, and withholds what too few patients are behind."""

    def __init__(self, context: ModelContext, disclosure: Disclosure, *, batch_size: int) -> None:
        self._context = context
        self._disclosure = disclosure
        self._batch_size = batch_size
        self._least = disclosure.policy.min_cell_size

    def reply(self, splits: Mapping[str, tuple[Data, Indices]], *, with_intervals: bool) -> Reply:
        """Return the reply with the metrics of the model as it stands. A split's name is the prefix of its metrics."""
        tells_counts = self._disclosure.allows("examples") and not self._disclosure.masked
        metrics: dict[str, float] = {}
        details = ScoreDetails()
        examples = 0
        for prefix, (data, indices) in splits.items():
            evaluate = partial(self._context.metrics, data, batch_size=self._batch_size)
            patients = patients_of(data, indices)
            found = evaluate(indices)
            # Plain metrics don't say which class they depend on, so one rare class withholds them all.
            if not (isinstance(found, Scores) or self.is_enough(data, indices)):
                continue
            if not (told := least_sizes.tellable(found, patients, self._least)):
                continue
            examples += len(indices)
            metrics |= {f"{prefix}_{name}": float(value) for name, value in told.items()}
            if isinstance(found, Scores):
                is_whole = told is found
                withheld = [] if is_whole else [name for name in told if math.isnan(told[name])]
                causes = found.causes | dict.fromkeys(withheld, least_sizes.RARE_CLASS)
                details.causes.update({f"{prefix}_{name}": cause for name, cause in causes.items()})
                if (histograms := found.histograms(self._least, patients)) is not None:
                    details.histograms[f"{prefix}_auroc"] = histograms if tells_counts and is_whole else None
            if with_intervals and prefix == "test":
                intervals = {f"test_{name}": each for name, each in intervals_of(told, evaluate, data, indices).items()}
                count = len(indices) if tells_counts else None
                details = details.model_copy(update={"intervals": intervals, "test_examples": count})
        if metrics:
            payload = details.encode() if details != ScoreDetails() else b""
            return Reply(examples=self._disclosure.count(examples), metrics=metrics, payload=payload)
        if self._least > 1 and any(len(indices) for _, indices in splits.values()):
            return Reply.failed(Failure.TOO_FEW_PATIENTS)
        return Reply(Status.NO_DATA)

    def is_enough(self, data: Data, indices: Indices) -> bool:
        """Return whether these examples have enough patients or none, in all and in each of the task's classes."""
        if self._least == 1 or not len(indices):
            return True
        patients = patients_of(data, indices)
        classes = self._context.task.class_members(data).values()
        groups = [patients, *(patients[has_class[indices]] for has_class in classes)]
        return not any(0 < least_sizes.count(group) < self._least for group in groups)
