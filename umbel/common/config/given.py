"""Classes that a config was given as objects. It holds their names, which can't always be imported."""

import sys
from typing import Any

_UNLISTED: dict[str, type] = {}
_GIVEN: set[str] = set()


def name_of(kind: Any) -> str:
    """Return a class's or a function's name as `module:Class`, under which this process can then find it."""
    name = f"{kind.__module__}:{kind.__qualname__}"
    _GIVEN.add(name)
    _UNLISTED.pop(name, None)
    if getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is not kind:
        _UNLISTED[name] = kind
    return name


def unlisted(name: str) -> type | None:
    """Return the class of this name if no module lists it, as when a function has made it."""
    return _UNLISTED.get(name)


def was_given(name: str) -> bool:
    """Return whether this process has been given the class as an object, which its program may have changed."""
    return name in _GIVEN


def only_here(name: str) -> bool:
    """Return whether another Python process would fail to import this `module:Class`."""
    return name.startswith("__main__:") or name in _UNLISTED
