"""Mistakes in an algorithm's class that would otherwise give a wrong result in silence."""

import difflib
import inspect
import logging
from collections.abc import Iterator, Mapping
from functools import cache
from types import CodeType

from umbel.algorithms.base import Algorithm, Part
from umbel.common.errors import UsageError

logger = logging.getLogger(__name__)

_METHODS = [name for name, value in vars(Algorithm).items() if inspect.isfunction(value) and not name.startswith("_")]


def overrides(algorithm: Algorithm, method: str) -> bool:
    """Return whether the algorithm has its own version of `method`."""
    return getattr(type(algorithm), method) is not getattr(Algorithm, method)


def check_declarations(algorithm: Algorithm) -> None:
    name = type(algorithm).__name__
    if private := list(algorithm.__private_attributes__):
        raise UsageError(
            f"{name}.{private[0]} would be shared by a process's sites, and lost on a resume. "
            "Return it as state from server_init or client_init."
        )
    _check_names(type(algorithm))
    for direction, method in (("downlink", "broadcast"), ("uplink", "client_update")):
        parts = getattr(algorithm, direction)
        if not (isinstance(parts, Mapping) and all(isinstance(part, Part) for part in parts.values())):
            raise UsageError(f'{name}.{direction} must name its parts, as in {{"momentum": umbel.Part()}}.')
        if parts and not overrides(algorithm, method):
            raise UsageError(f"{name} declares {direction} parts, and has no {method} to return them.")
    if overrides(algorithm, "broadcast") and not algorithm.downlink:
        raise UsageError(f'{name}.broadcast needs its parts declared, as in downlink = {{"c": umbel.Part()}}.')


@cache
def _check_names(kind: type[Algorithm]) -> None:
    """Point out a public method that neither Umbel nor the class itself calls, which is likely a misspelt one."""
    own = {
        name: value
        for each in kind.__mro__
        if each not in Algorithm.__mro__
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
        if name.startswith("_") or name in called or name in validators or hasattr(Algorithm, name):
            continue
        problem = f"Umbel never calls {kind.__name__}.{name}."
        if near := difflib.get_close_matches(name, _METHODS, n=1, cutoff=0.85):
            raise UsageError(f"{problem} Did you mean {near[0]}?")
        logger.warning("%s Its methods are %s.", problem, ", ".join(_METHODS))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
