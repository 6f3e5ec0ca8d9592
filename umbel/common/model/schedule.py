"""The schedule of the local learning rate. A rate follows from the round and the step, so a site keeps no state."""

import math
from collections.abc import Iterable

from umbel.common.config.schema import TrainConfig

LEAST_DISTANCE = 1e-30  # so that a round in which nothing moves can still be divided by


def learning_rate(train: TrainConfig, *, round_number: int, step: int, steps: int) -> float:
    """Return the learning rate at `step` (from 0) of the `steps` in round `round_number` (from 1)."""
    taken = (round_number - 1) * steps + step
    if taken < train.warmup_steps:
        return train.lr * (taken + 1) / train.warmup_steps
    if train.schedule == "constant":
        return train.lr
    if train.schedule == "step":
        return train.lr * train.gamma ** sum(round_number > milestone for milestone in train.milestones)
    if train.schedule == "exponential":
        return train.lr * train.gamma ** (round_number - 1)
    span = (train.schedule_rounds or 1) * steps - train.warmup_steps
    progress = min(1.0, (taken - train.warmup_steps) / max(1, span))
    if train.schedule == "cosine":
        return train.lr * (1 + math.cos(math.pi * progress)) / 2
    return train.lr * (1 - progress) ** train.power


def distance_travelled(train: TrainConfig, rates: Iterable[float]) -> float:
    """Return how far SGD with these learning rates moves a weight whose gradient is 1 at the start.

    With plain SGD that is the sum of the rates. FedNova (Wang et al. 2020) and SCAFFOLD divide an update by it.
    """
    distance = velocity = 0.0
    for rate in rates:
        gradient = 1 - (train.weight_decay + train.proximal) * distance
        velocity = (train.momentum or 0) * velocity + gradient
        distance += rate * velocity
    return max(distance, LEAST_DISTANCE)
