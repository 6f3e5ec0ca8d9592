"""Finding the mistakes in an algorithm's class, such as a misspelt method, that would silently give a wrong result."""

import difflib
import inspect
import logging
from collections.abc import Iterator, Mapping
from functools import cache
from types import CodeType

from umbel.algorithms.base import Algorithm, Part
from umbel.common.config.catalog import Plugin
from umbel.common.errors import UsageError

logger = logging.getLogger(__name__)


def overrides(algorithm: Algorithm, method: str) -> bool:
    """Return whether the algorithm has its own version of `method`."""
    return getattr(type(algorithm), method) is not getattr(Algorithm, method)


def check_declarations(algorithm: Algorithm) -> None:
    """Raise `UsageError` if an algorithm's class is written wrongly.

    It may have no private attributes or misspelt methods, and the extra tensors that it declares in `uplink` and
    `downlink` need the methods that return them.
    """
    name = type(algorithm).__name__
    if private := list(algorithm.__private_attributes__):
        raise UsageError(
            f"{name}.{private[0]} would be shared by a process's sites, and lost on a resume. "
            "Return it as state from server_init or client_init.",
            code="state-on-self",
        )
    check_method_names(type(algorithm), Algorithm)
    for direction, method in (("downlink", "broadcast"), ("uplink", "client_update")):
        parts = getattr(algorithm, direction)
        if not (isinstance(parts, Mapping) and all(isinstance(part, Part) for part in parts.values())):
            raise UsageError(
                f'{name}.{direction} must name its parts, as in {{"momentum": umbel.Part()}}.', code="bad-parts"
            )
        if parts and not overrides(algorithm, method):
            raise UsageError(
                f"{name} declares {direction} parts, and has no {method} to return them.", code="parts-without-method"
            )
    if overrides(algorithm, "broadcast") and not algorithm.downlink:
        raise UsageError(
            f'{name}.broadcast needs its parts declared, as in downlink = {{"c": umbel.Part()}}.',
            code="undeclared-parts",
        )


@cache
def check_method_names(kind: type[Plugin], base: type[Plugin]) -> None:
    """Warn of each public method of a user's class that nothing calls, and refuse one that looks like a misspelling.

    Args:
        kind: The user's class.
        base: The interface that the class implements, such as `umbel.Algorithm`, whose methods Umbel does call.
    """
    known = [name for name, value in vars(base).items() if inspect.isfunction(value) and not name.startswith("_")]
    own = {
        name: value
        for each in kind.__mro__
        if each not in base.__mro__
        for name, value in vars(each).items()
        if inspect.isfunction(value)
    }
    called = {name for function in own.values() for name in _names_in(function.__code__)}
    validators = {
        name
        for group in ("model_validators", "field_validators")
        for name in getattr(kind.__pydantic_decorators__, group)
    }
    for name in own:
        if name.startswith("_") or name in called or name in validators or hasattr(base, name):
            continue
        problem = f"Umbel never calls {kind.__name__}.{name}."
        if near := difflib.get_close_matches(name, known, n=1, cutoff=0.85):
            raise UsageError(f"{problem} Did you mean {near[0]}?", code="misspelt-method")
        logger.warning("%s Its methods are %s.", problem, ", ".join(known), extra={"code": "uncalled-method"})


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that a function's code uses, with those of the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
