"""The part of the task interface that defines a model's loss and metrics."""

import copy
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from umbel.common.config.catalog import Plugin
from umbel.common.errors import UsageError
from umbel.metrics.scores import Scores
from umbel.metrics.small_cells import CellRule
from umbel.metrics.terms import LONGEST_NAME, OWN, Arrays, Sums, Terms, Withheld, in_ascii

_MOST_OWN_NUMBERS = 50_000
# Less is better for these metrics whatever a task's `costs` list, unless the name says that they are negated.
_KNOWN_COSTS = (
    *("loss", "error", "err", "mae", "mse", "rmse", "mape", "smape", "msle", "rmsle", "l1", "l2"),
    *("nll", "perplexity", "ppl", "brier", "ece", "wer", "cer"),
)
_ROOTS_OF_MEANS = ("rmse", "rmsle")  # a batch's value is squared before it is averaged


class Scoring(Plugin):
    """The methods and attributes with which a `Task` defines its loss and its metrics."""

    # The metric that picks the best model.
    headline: ClassVar[str] = "loss"
    # The metrics of which less is better, beside the usual errors. Of every other metric, more is better.
    costs: ClassVar[frozenset[str]] = frozenset({"loss", "error", "mae", "mse", "rmse", "perplexity", "brier"})

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """Return the mean loss of a batch, which training minimises.

        To log parts of the loss too, return a mapping that has them beside the whole, which is named "loss".

        Args:
            model: The model to apply.
            batch: What the task's `batch` method returned, on the model's device.
        """

    def score(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor | float]:
        """Return the evaluation metrics of a batch by name, each a mean over its examples. By default, the loss.

        A metric named `rmse` or `rmsle` is the root of such a mean, and is combined as one. For any other metric that
        is no mean, such as R², write `metric_sums`.

        Args:
            model: The model to evaluate.
            batch: What the task's `batch` method returned, on the model's device.
        """
        loss = self.loss(model, batch)
        return {"loss": loss} if isinstance(loss, Tensor) else loss

    def metric_sums(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor | float]:
        """Return named sums over a batch, for a metric that is not a mean over examples, such as precision.

        Umbel adds them over the batches and the sites, and gives the totals to `metrics_from_sums`. A sum may be a
        number or a tensor. Its shape, and whether it is an integer, must be the same for every batch at every site.

        Args:
            model: The model to evaluate.
            batch: What the task's `batch` method returned, on the model's device.

        Example:
            def metric_sums(self, model, batch):
                flagged = model(batch[0]).argmax(1) == 1
                return {"flagged": flagged.sum(), "hits": (flagged & (batch[1] == 1)).sum()}
        """
        return {}

    def metrics_from_sums(self, sums: Mapping[str, Tensor]) -> Mapping[str, Tensor | float]:
        """Return metrics by name from the totals of `metric_sums`, with NaN for a metric that is undefined.

        This method also runs at a server that has no data, so it must read none.

        Args:
            sums: The totals, as int64 or float64 tensors on the CPU.

        Example:
            def metrics_from_sums(self, sums):
                return {"precision": sums["hits"] / sums["flagged"]}
        """
        raise UsageError(
            f"{type(self).__name__} has metric_sums and no metrics_from_sums method. Write it.", code="unfinished-sums"
        )

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        """Return the metrics of all the batches together: the means of `score`, and those of `metrics_from_sums`.

        Override this for a metric that needs all the predictions at once. Umbel can't pool a plain dict over the sites,
        so it then reports the mean of the sites' values, as `mean_NAME`. `umbel.classification_metrics` can be pooled.

        Args:
            model: The model to evaluate, already in evaluation mode and with gradients off.
            batches: Pairs of a batch and its number of examples.
        """
        totals: dict[str, dict[int, float]] = defaultdict(dict)  # by metric, and then by the batch's number
        sizes: list[int] = []
        own: Sums = {}
        for batch, size in batches:
            for name, value in self._named("score", self.score(model, batch)).items():
                mean = float(value)  # once, since each conversion waits for the GPU
                if _is_root(name):
                    mean *= mean
                totals[name][len(sizes)] = mean * size
            sizes.append(size)
            for name, value in self._named("metric_sums", self.metric_sums(model, batch)).items():
                own[name] = self._added(name, own.get(name), value)
        found = {name: sum(by_batch.values()) / sum(sizes) for name, by_batch in totals.items()}
        found |= {name: math.sqrt(mean) for name, mean in found.items() if _is_root(name)}
        from_sums: Mapping[str, Any] = {}
        if own:
            if sum(total.numel() for total in own.values()) > _MOST_OWN_NUMBERS or not all(map(in_ascii, own)):
                raise UsageError(
                    f"{type(self).__name__}.metric_sums may give {_MOST_OWN_NUMBERS:,} numbers in all, under names of "
                    f"1 to {LONGEST_NAME} characters. Give fewer, or shorter names.",
                    code="sums-too-large",
                )
            copies = {name: total.clone() for name, total in own.items()}
            from_sums = self._named("metrics_from_sums", self.metrics_from_sums(copies))
            for name, value in from_sums.items():
                found[name] = float(value)
                totals.pop(name, None)
        return Scores(found, _BatchTerms(totals, sizes, own, tuple(from_sums)))

    def _named(self, method: str, result: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the metrics that the task's `method` gave, or raise `UsageError` if they aren't a mapping."""
        if not isinstance(result, Mapping):
            raise UsageError(
                f'{type(self).__name__}.{method} must return named metrics, as in {{"loss": value}}.',
                code="unnamed-metrics",
            )
        return result

    def _added(self, name: str, total: Tensor | None, value: Tensor | float) -> Tensor:
        """Return the running total of one of `metric_sums` with a batch's value added, in 64 bits on the CPU."""
        term = value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        term = term.to(torch.float64 if term.is_floating_point() else torch.int64, copy=True)
        if total is None:
            return term
        if (term.shape, term.dtype) != (total.shape, total.dtype):
            raise UsageError(
                f"{type(self).__name__}.metric_sums gives {name!r} another shape or type for one batch than for "
                "another. Sum over the batch's examples, and give `bincount` a minlength.",
                code="uneven-sums",
            )
        return total + term


class _BatchTerms(Terms):
    """Each batch's metric totals from the default `evaluate`, kept for pooling over sites and confidence intervals.

    It also holds the totals of the task's `metric_sums`.
    """

    def __init__(
        self, totals: Mapping[str, Mapping[int, float]], sizes: list[int], own: Sums, own_metrics: tuple[str, ...]
    ) -> None:
        columns = {
            f"{'root_mean' if _is_root(name) else 'mean'}/{in_ascii(name)}": np.array(
                [(by_batch.get(at, 0.0), size) for at, size in enumerate(sizes)]
            )
            for name, by_batch in totals.items()
            if in_ascii(name)
        }
        super().__init__(columns, np.array(sizes, np.int64))
        self._own = {OWN + in_ascii(name): total for name, total in own.items()}
        self._own_metrics = own_metrics

    def sums(self) -> Arrays:
        return super().sums() | {name: total.numpy().copy() for name, total in self._own.items()}

    def without_small_cells(self, rule: CellRule) -> Self:
        """Return a copy that keeps all `metric_sums` totals from the server if any is a count that could expose people.

        That is an integer above 0 and below the rule's minimum cell size.
        """
        safe = copy.copy(self)
        counts = (total for total in self._own.values() if not total.is_floating_point())
        if any(((total > 0) & (total < rule.least)).any() for total in counts):
            safe.withheld = (Withheld(tuple(self._own), self._own_metrics, also_own=True),)
        return safe


def direction(task: Scoring, metric: str) -> int:
    """Return 1 if more of the `metric` is better, and -1 if less is. It may have a prefix, as in `val_loss`."""
    is_listed = any(f"_{metric}".endswith(f"_{cost}") for cost in task.costs)
    return -1 if is_listed or _is_named(metric, _KNOWN_COSTS) else 1


def _is_root(metric: str) -> bool:
    return _is_named(metric, _ROOTS_OF_MEANS)


def _is_named(metric: str, endings: Collection[str]) -> bool:
    """Return whether a metric's last word is one of these in any case, and its name doesn't say that it is negated."""
    *first, last = metric.lower().split("_")
    return last in endings and not {"neg", "negative", "minus"}.intersection(first)
