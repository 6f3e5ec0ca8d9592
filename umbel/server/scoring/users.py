"""Scoring the global model on held-out users: whole simulated sites that never train.

The server's process scores them itself, so the results are the same on every engine, and cost no site any traffic.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from umbel.common.errors import UsageError
from umbel.common.storage.metrics import USERS
from umbel.experiment import Experiment
from umbel.metrics import Sums, as_scores, pooled_metrics
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.tasks.evaluation import evaluate, prefixed
from umbel.tasks.splits.on_demand import load_site
from umbel.tasks.splits.partition import Indices
from umbel.tasks.splits.roles import Roles

_KEYS = {"val": "clients.validation_users", "test": "clients.test_users"}


class HeldOutUsers:
    """A run's validation users and test users, whose data is read one user at a time.

    Each evaluation takes the same random cohort of them. A new cohort for each round would make the best round the
    one with the easiest users.

    Attributes:
        splits: Those of "val" and "test" that have users.
    """

    def __init__(self, experiment: Experiment, context: ModelContext) -> None:
        self._experiment = experiment
        self._config = config = experiment.config
        self._context = context
        self._indices = Roles(config.clients.count, config.clients, config.seed).held_out
        self.splits = [split for split, indices in self._indices.items() if indices]

    def require_examples(self) -> None:
        """Raise `UsageError` if all of a split's users are empty, which an uneven partition can bring about."""
        for split in self.splits:
            if next(self._cohort(split), None) is None:
                raise UsageError(f"No user of {_KEYS[split]} has an example. Hold out more.", code="nothing-held-out")

    def score(self, splits: Sequence[str] = ("val", "test")) -> dict[str, float]:
        """Return the metrics of the model as it stands on the users of these splits, as in `user_val_p10_accuracy`."""
        metrics: dict[str, float] = {}
        for split in filter(self.splits.__contains__, splits):
            metrics |= prefixed(f"{USERS}{split}", self._summary(split))
        return {name: float(f"{value:.7g}") for name, value in metrics.items()}

    def _cohort(self, split: str) -> Iterator[tuple[Data, Indices]]:
        """Yield the examples of the first `evaluate.cohort` users that have any."""
        users = filter(lambda user: len(user[1]), self._users(split))
        return itertools.islice(users, self._config.evaluate.cohort)

    def _users(self, split: str) -> Iterator[tuple[Data, Indices]]:
        if self._config.clients.on_demand:
            for index in self._indices[split]:
                data = load_site(self._context.task, self._config, index)
                yield data, np.arange(len(data))
        else:
            data = self._experiment.training_data()
            shares = list(self._experiment.partition.sites.values())
            yield from ((data, shares[index]) for index in self._indices[split])

    def _summary(self, split: str) -> dict[str, float]:
        """Return each metric over all the cohort's examples, and its mean and percentiles over the users."""
        own: dict[str, list[tuple[float, int]]] = defaultdict(list)  # by metric, each user's value and size
        total: Sums | None = {}
        users = 0
        for data, indices in self._cohort(split):
            scores = as_scores(evaluate(self._context, data, indices, batch_size=self._config.evaluate.batch_size))
            users += 1
            total = _added(total, scores.sums())
            for name, value in scores.items():
                own[name].append((float(value), len(indices)))
        pooled = pooled_metrics(self._context.task, total) if total else {}
        found = {name: pooled[name] for name in own if name in pooled}
        for name, pairs in own.items():
            # A user's AUROC is undefined if the user has one class. An infinite loss is a result, and stays in.
            if not (defined := [(value, size) for value, size in pairs if not math.isnan(value)]):
                continue
            values, sizes = zip(*defined, strict=True)
            if name not in pooled:
                found[f"weighted_mean_{name}"] = float(np.average(values, weights=sizes))
            found[f"mean_{name}"] = statistics.fmean(values)
            percentiles = self._config.evaluate.percentiles or ()
            with np.errstate(invalid="ignore"):
                found |= {f"p{share}_{name}": float(np.percentile(values, share)) for share in percentiles}
        return found | {"users": users}


def _added(total: Sums | None, sums: Sums) -> Sums | None:
    """Return the running total of the users' sums with one more user's, or None if the sums can't be pooled."""
    if total is None or not sums or any(total[name].shape != sums[name].shape for name in total.keys() & sums.keys()):
        return None
    return total | {name: total[name] + each if name in total else each for name, each in sums.items()}
