"""Checking that a part of Flower is what a patch expects, so that a change in Flower can't switch a patch off."""

import inspect
from importlib.metadata import version
from typing import Any

from umbel.common.errors import UsageError
from umbel.transport.flower.fleet import INSTALL_COMMANDS, installed_transport


def target(owner: object, name: str, *parameters: str) -> Any:
    """Return the attribute `name` of one of Flower's modules, classes or objects, which a patch replaces or uses.

    Raise `UsageError` if it is missing, or if it isn't a function whose first parameters are `parameters`.
    """
    place = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    if not hasattr(owner, name):
        raise changed_flower(f"{place} is missing")
    found = getattr(owner, name)
    if parameters and (not callable(found) or (*inspect.signature(found).parameters,)[: len(parameters)] != parameters):
        raise changed_flower(f"{place} doesn't take {', '.join(parameters)}")
    return found


def require_use(module: object, function: str, *names: str) -> None:
    """Raise `UsageError` unless a function of Flower's refers to `names`, through which a patch takes effect."""
    if unused := set(names) - set(inspect.unwrap(target(module, function)).__code__.co_names):
        raise changed_flower(f"{function} doesn't use {', '.join(sorted(unused))}")


def changed_flower(difference: str) -> UsageError:
    """Return the error for an installed Flower that differs from those for which the patches were written."""
    return UsageError(
        f"Umbel can't patch Flower {version('flwr')}: {difference}. Install a release that Umbel is tested with: "
        f"`{INSTALL_COMMANDS[installed_transport()]}`.",
        code="flower-changed",
    )
