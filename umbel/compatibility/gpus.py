"""Checks for settings that can't be used with `train.gpus`. Whether the model can be split shows only when it runs."""

from collections.abc import Iterator

from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict

_ONE_GPU = {"train.gpus": 1}


def at_sites(choices: Choices) -> Iterator[Conflict]:
    train = choices.config.train
    if train.gpus > train.batch_size:
        reason = f"A batch of {train.batch_size} has too few examples to share among {train.gpus} GPUs."
        yield Conflict("gpus-exceed-batch", reason, _ONE_GPU, {"train.batch_size": train.gpus})
    if train.gpus > 1 and choices.privacy.needs_providers:
        yield Conflict(
            "provider-privacy-with-gpus",
            "Provider-level privacy hides any failure in training, so a model that can't be split, or a lost GPU, "
            "would leave providers out unnoticed.",
            _ONE_GPU,
        )
