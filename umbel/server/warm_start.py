"""A warm start: training on generated examples at the server, before any site is asked."""

import logging

import numpy as np

from umbel.common.config.schema import Config, TrainConfig
from umbel.common.errors import UsageError
from umbel.common.model.layout import Weights
from umbel.common.seeding import seeded_globals
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.training.job import Diverged, Job
from umbel.training.loop import Trainer

logger = logging.getLogger(__name__)


def warmed(context: ModelContext, config: Config, first: Weights) -> Weights:
    """Return the weights after the config's warm start, which follows from the seed alone."""
    warm = config.warm_start
    if not warm.steps:
        return first
    with seeded_globals(config.seed, "warm start"):
        data = Data(context.task.generated_examples(warm.steps * warm.batch_size))
    logger.info("Warm start: %d steps on %d generated examples.", warm.steps, len(data))
    train = TrainConfig(optimizer="adamw", lr=warm.lr, batch_size=warm.batch_size, steps=warm.steps)
    job = Job(start=first, data=data, indices=np.arange(len(data)), round=1, owner=("warm start",))
    try:
        Trainer(context, own=train, held=list(context.frozen_batchnorms.values())).train(job)
    except Diverged:
        raise UsageError("The warm start's loss turned NaN or infinite. Lower warm_start.lr.") from None
    return context.layout.read(context.model)
