"""The part of the task interface that scores a model."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from umbel.common.config.catalog import Plugin
from umbel.common.errors import UsageError


class Scoring(Plugin):
    """The methods and attributes with which a `Task` defines its loss and its metrics."""

    headline: ClassVar[str] = "loss"
    costs: ClassVar[frozenset[str]] = frozenset({"loss", "error", "mae", "mse", "rmse", "perplexity"})

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """Return the batch's mean loss, or a mapping that holds it as "loss" beside parts of it to log."""

    def score(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor | float]:
        """Return the metrics of a batch, each a mean over its examples."""
        loss = self.loss(model, batch)
        return {"loss": loss} if isinstance(loss, Tensor) else loss

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        """Return the metrics over (batch, size) pairs. Write this in place of `score` if they aren't plain means."""
        totals: dict[str, float] = defaultdict(float)
        count = 0
        for batch, size in batches:
            count += size
            if not isinstance(metrics := self.score(model, batch), Mapping):
                raise UsageError(f'{type(self).__name__}.score must return named figures, as in {{"loss": value}}.')
            for name, value in metrics.items():
                totals[name] += float(value) * size
        return {name: total / count for name, total in totals.items()}


def direction(task: Scoring, figure: str) -> int:
    """Return 1 if more of the metric is better, and -1 if less is. Its name may have a prefix, as in `val_loss`."""
    return -1 if any(f"_{figure}".endswith(f"_{cost}") for cost in task.costs) else 1
