"""A classification task that makes up each site's examples, so that a million sites need no files."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from umbel.common.seeding import numpy_generator
from umbel.metrics.scores import classification_metrics
from umbel.tasks.base import Data, Split, Task

_POOLED_SITES = {"train": 100, "test": 20}  # whose examples `load` gives
_SIZE_SPREAD = 0.5  # the standard deviation of the logarithm of a site's size


class SyntheticTask(Task):
    """Sites that differ in their sizes, their inputs and their labelling rules, after Li et al. (2020).

    A site's inputs are Gaussian around a centre of its own. Its label is the largest output of a linear map, which is
    the sum of a part that all sites share and a part of its own. The data is the same under every seed.
    """

    name: ClassVar[str] = "synthetic"
    headline: ClassVar[str] = "accuracy"
    fork_safe: ClassVar[bool] = True

    features: int = Field(60, ge=1, le=10_000, description="The numbers in one input.")
    classes: int = Field(10, ge=2, le=1000, description="The number of classes.")
    examples: int = Field(20, ge=1, le=100_000, description="The median number of examples at a site.")
    input_shift: float = Field(0.5, ge=0, le=100, description="How far a site's inputs lie from the others'.")
    rule_shift: float = Field(0.3, ge=0, le=100, description="How far a site's labelling rule is from the shared one.")

    @classmethod
    def loading_keys(cls, options: Any) -> tuple[str, ...]:
        return ()

    def build_model(self) -> nn.Module:
        return nn.Linear(self.features, self.classes)

    def load_site(self, index: int) -> Data:
        return _as_data(*self._site("train", index))

    def load(self, split: Split) -> Data:
        """Return some sites' examples pooled, for the other partitions. The test split comes from further sites."""
        inputs, labels = zip(*(self._site(split, index) for index in range(_POOLED_SITES[split])), strict=True)
        sites = np.repeat([f"site-{index}" for index in range(len(labels))], list(map(len, labels)))
        return _as_data(np.concatenate(inputs), np.concatenate(labels), sites if split == "train" else None)

    def made_up_examples(self) -> TensorDataset:
        return _as_data(*self._site("made-up", 0)).examples

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return cross_entropy(model(batch[0]), batch[1])

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        logits, labels = zip(*((model(batch[0]), batch[1]) for batch, _ in batches), strict=True)
        return classification_metrics(torch.cat(logits), torch.cat(labels))

    @cached_property
    def _shared_rule(self) -> NDArray[np.float64]:
        return numpy_generator("synthetic", "rule").standard_normal((self.features, self.classes))

    def _site(self, purpose: str, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return one site's inputs and labels."""
        generator = numpy_generator("synthetic", purpose, index)
        count = max(1, round(self.examples * generator.lognormal(sigma=_SIZE_SPREAD)))
        centre = self.input_shift * generator.standard_normal(self.features)
        rule = self._shared_rule + self.rule_shift * generator.standard_normal(self._shared_rule.shape)
        inputs = centre + generator.standard_normal((count, self.features))
        return inputs, (inputs @ rule).argmax(1)


def _as_data(inputs: NDArray[Any], labels: NDArray[Any], sites: NDArray[Any] | None = None) -> Data:
    return Data(TensorDataset(torch.from_numpy(inputs).float(), torch.from_numpy(labels)), labels=labels, sites=sites)
