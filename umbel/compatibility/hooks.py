"""Checks for settings that conflict with a task's own optimiser, scheduler, data loader or training loop."""

from collections.abc import Collection, Iterator

from umbel.common.config.schema import TrainConfig
from umbel.compatibility.algorithms import FEDAVG
from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict

# The keys of `[train]` that have no effect once the task overrides a hook.
_REPLACED_KEYS = {
    "build_optimizer": "optimizer momentum weight_decay",
    "build_scheduler": "schedule warmup_steps",
    "build_loader": "",
    "fit": (
        "optimizer momentum weight_decay steps accumulate workers warmup_steps keep_optimizer clip_grad_norm proximal "
        "precision gpus"
    ),
}


def at_sites(choices: Choices, overridden_hooks: Collection[str]) -> Iterator[Conflict]:
    config = choices.config
    checked = choices.algorithm
    if "fit" in overridden_hooks:
        yield from _with_own_fit(choices)
    for hook in sorted(overridden_hooks):
        for key in _REPLACED_KEYS[hook].split():
            default = TrainConfig.model_fields[key].default
            if getattr(config.train, key) != default:
                reason = f"The task writes {hook}, so train.{key} would do nothing."
                yield Conflict("hook-replaces-key", reason, {f"train.{key}": default})
    if "build_scheduler" in overridden_hooks and "build_optimizer" not in overridden_hooks:
        reason = "The task writes build_scheduler, which needs an optimiser of the task's own."
        yield Conflict("own-scheduler-needs-own-optimizer", reason, "to write build_optimizer too", "train.schedule")
    if "build_scheduler" in overridden_hooks and checked.has_phases:
        reason = f"{checked.name} trains in phases, and the task's scheduler counts one line of steps."
        yield Conflict("own-scheduler-with-phases", reason, FEDAVG, "train.schedule in place of build_scheduler")
    if checked.algorithm.uses_distance and ("build_optimizer" in overridden_hooks or "fit" in overridden_hooks):
        yield Conflict(
            "distance-with-own-optimizer",
            f"{checked.name} needs to know how far a gradient moves a weight, and the task's own optimiser hides that.",
            FEDAVG,
            "train.optimizer=sgd in place of the task's optimiser",
        )
    if choices.attack and choices.attack.poisons and ("build_loader" in overridden_hooks or "fit" in overridden_hooks):
        yield Conflict(
            "label-flip-with-own-batches",
            f"faults.kind = {config.faults.kind!r} changes Umbel's batches, and the task makes its own.",
            # Distributed noise takes no other kind of fault.
            {"faults.share": 0} if choices.privacy.shares_noise else {"faults.kind": "flipped"},
        )


def _with_own_fit(choices: Choices) -> Iterator[Conflict]:
    config = choices.config
    checked = choices.algorithm
    if config.round_kind.exchanges_models:
        reason = f"Under {config.round_kind.title} a contact can come after any step, and the task's fit has no steps."
        yield Conflict("quafl-with-own-fit", reason, choices.instead_of_quafl)
    if checked.changes_steps or checked.has_phases or checked.keeps_personal_model:
        reason = f"{checked.name} changes the local steps, and the task's fit takes those by itself."
        yield Conflict("algorithm-with-own-fit", reason, FEDAVG, "build_optimizer and build_loader in place of fit")
    if config.privacy.project:
        reason = "privacy.project acts after every local step, and the task's fit takes those by itself."
        yield Conflict("projection-with-own-fit", reason, {"privacy.project": False})
