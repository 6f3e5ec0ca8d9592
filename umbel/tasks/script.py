"""Detecting which parts of local training a task overrides: the optimiser, scheduler, loader or whole loop."""

import inspect
from typing import ClassVar

from umbel.common.errors import UsageError
from umbel.tasks.base import Task
from umbel.tasks.hooks.training import TrainingHooks

_HOOKS = ("build_optimizer", "build_scheduler", "build_loader", "fit")


class ScriptTask(Task):
    """A `Task` whose random augmentation is seeded for each batch, so that `train.workers` changes no result.

    Choose it for that alone: any `Task` may write its own `build_optimizer`, `build_loader` or `fit`.
    """

    seeds_each_batch: ClassVar[bool] = True


def overridden_hooks(kind: type[Task]) -> frozenset[str]:
    """Return which of `build_optimizer`, `build_scheduler`, `build_loader` and `fit` a task class implements.

    Raises:
        UsageError: The class has an unrelated member with the name of such a hook, or a key that a property hides.
    """
    for key, field in kind.model_fields.items():
        # A key may share a hook's name, since stored runs hold keys.
        # But pydantic makes the hook its default if it has none.
        inherits_hook = key in _HOOKS and field.default is getattr(TrainingHooks, key)
        if inherits_hook or isinstance(inspect.getattr_static(kind, key, None), property):
            raise UsageError(
                f"{kind.__name__}'s key {key} has the name of a member of umbel.Task, which hides it. Rename the key.",
                code="hook-name-clash",
            )
    if not issubclass(kind, ScriptTask):  # whose subclasses mean these names as hooks, whatever their arguments
        for name in _HOOKS:
            _require_meant_as_hook(kind, name)
    return frozenset(name for name in _HOOKS if getattr(kind, name) is not getattr(TrainingHooks, name))


def _require_meant_as_hook(kind: type[Task], name: str) -> None:
    """Raise `UsageError` if a task's member, such as `fit`, has a training hook's name only by accident.

    The signs are other argument names, or a base class that comes after `Task`. Umbel would take it for the hook.
    """
    owners = [each for each in kind.__mro__ if name in vars(each)]
    if owners == [TrainingHooks]:
        return
    expected = _argument_names(getattr(TrainingHooks, name))
    if owners[0] is TrainingHooks or _argument_names(getattr(kind, name)) != expected:
        raise UsageError(
            f"{kind.__name__}.{name} clashes with the hook {name}(self, {', '.join(expected)}) of umbel.Task, which "
            "takes over part of training. Rename yours, or if you mean the hook, give it those argument names in a "
            "class that comes before umbel.Task.",
            code="hook-name-clash",
        )


def _argument_names(member: object) -> list[str]:
    return [name for name in inspect.signature(member).parameters if name != "self"] if callable(member) else []
