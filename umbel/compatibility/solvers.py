"""Checks that a run whose model a solver fits, such as Newton's method, has no settings that are meant for training."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from umbel.common.config.schema import Config, Plan, TrainConfig
from umbel.compatibility.conflict import Conflict

_OF_TRAINING = (
    *(f"train.{key}" for key in TrainConfig.model_fields if key != "device"),
    "lora.rank",
    "algorithm.name",
    "uplink.codec",
    "downlink.codec",
    "faults.share",
    "clients.per_round",
    "query",
)
_OF_THE_SERVER = (
    *(f"strategy.{key}" for key in ("name", "aggregate", "nearest_neighbor_mixing", "optimizer", "lr", "momentum")),
    "clients.selection",
    "start_from",
    "warm_start.steps",
    "simulation.observers",
    "speed.dropout",
    "evaluate.patience",
)


def conflicts(config: Config | Plan, title: str) -> Iterator[Conflict]:
    """Yield the conflicts of a run's settings with the solver that has this title."""
    remedy = "a linear model or an MLP with task.solver=sgd"
    if config.privacy.on:
        reason = (
            f"{title} needs exact sums, and nothing bounds what one patient adds to them, so no noise can cover it."
        )
        yield Conflict("solver-with-privacy", reason, remedy)
    if idle := _training_settings(config):
        reason = f"{title} takes the place of training, so {' and '.join(idle)} would do nothing."
        yield Conflict("solver-with-training-settings", reason, idle, remedy)


def asks_for_training(config: Config) -> bool:
    """Return whether an experiment has a `[train]` section, or anything else that only gradient descent can give."""
    has_section = "train" in config.model_fields_set and config.train.model_fields_set != {"device"}
    return has_section or any(conflicts(config, ""))


def _training_settings(config: Config | Plan) -> dict[str, Any]:
    """Return the settings of training that are not at their defaults, each with its default."""
    plain = Config(task=config.task)
    keys = _OF_TRAINING + (_OF_THE_SERVER if isinstance(config, Config) else ())
    return {key: attrgetter(key)(plain) for key in keys if attrgetter(key)(config) != attrgetter(key)(plain)}
