"""Calling a task's own training loop, `Task.fit`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from umbel.common.config.schema import TrainConfig
from umbel.common.errors import Unsupported
from umbel.common.model.schedule import learning_rate
from umbel.common.seeding import Part, derive_seed, seed_globals
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext

_SEEDS = 2**31  # NumPy and Lightning take no seed of more than 32 bits
_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers")


def fit_config(context: ModelContext, train: TrainConfig, number: int, owner: Sequence[Part]) -> dict[str, Any]:
    """Return the `config` that `Task.fit` gets in round `number`. `owner` has the site's name, and any provider's."""
    return {
        "round": number,
        "lr": learning_rate(train, round_number=number, step=0, steps=1),
        "epochs": train.epochs or 1,
        "batch_size": train.batch_size,
        "device": context.device,
        "seed": derive_seed(context.config.seed, number, *owner, "fit") % _SEEDS,
        "site": str(owner[0]),
    }


def call_fit(context: ModelContext, data: Data, config: Mapping[str, Any]) -> Mapping[str, float]:
    """Have the task's `fit` train the context's model on `data`, and return the metrics that it reports."""
    context.model.zero_grad()
    with _varying_framework_seeds(config["seed"], context.device) if context.task.conventions > 1 else nullcontext():
        reported = context.task.fit(context.model, data, config)
    if not isinstance(reported, Mapping | None):
        raise Unsupported(
            f"{type(context.task).__name__}.fit must train the model that it is given, and return None or named "
            'metrics, as in {"loss": value}.',
            code="bad-fit-result",
        )
    context.model.to(context.device)
    return reported or {}


@contextmanager
def _varying_framework_seeds(own_seed: int, device: torch.device) -> Iterator[None]:
    """During the block, mix `own_seed` into any other seed that a training framework gives the global generators.

    Hugging Face's `Trainer` seeds them with 42 unasked, and a Lightning script usually calls `seed_everything`. Every
    site would then shuffle and drop out alike in every round. The frameworks seed torch last, so that is where all the
    generators are seeded again. A user's own call of `torch.manual_seed` stays as it is, since sites may need to draw
    the same numbers.
    """

    def varying(seed_torch: Callable[[int], Any]) -> Callable[[int], Any]:
        def seed_anew(seed: int) -> Any:
            generator = seed_torch(seed)
            caller = inspect.currentframe().f_back.f_globals.get("__name__", "")  # type: ignore[union-attr]
            if seed != own_seed and caller.partition(".")[0] in _FRAMEWORKS:
                seed_globals(own_seed, int(seed), device=device)
            return generator

        return seed_anew

    plain = torch.manual_seed, torch.cuda.manual_seed_all
    torch.manual_seed, torch.cuda.manual_seed_all = map(varying, plain)  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.manual_seed, torch.cuda.manual_seed_all = plain
