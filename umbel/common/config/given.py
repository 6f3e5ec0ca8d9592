"""A registry of the classes and functions that a program put into a config as objects.

A config stores only `module:Class` names. A class that was defined in a function or a notebook can't be imported by its
name, so this process remembers the object.
"""

import sys
from typing import Any

_UNLISTED: dict[str, type] = {}
_GIVEN: set[str] = set()


def name_of(kind: Any) -> str:
    """Return the `module:Class` name of a class or a function, and register the object so that the name finds it."""
    name = f"{kind.__module__}:{kind.__qualname__}"
    _GIVEN.add(name)
    _UNLISTED.pop(name, None)
    if getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is not kind:
        _UNLISTED[name] = kind
    return name


def unlisted(name: str) -> type | None:
    """Return the user's class that is registered as `name` because it can't be imported by name, or else None."""
    return _UNLISTED.get(name)


def was_given(name: str) -> bool:
    """Return whether the user passed the class `module:Class` into a config as a Python object, and not only by name.

    The program may have changed such a class, so importing the name in another process may give other behaviour.
    """
    return name in _GIVEN


def only_here(name: str) -> bool:
    """Return whether another Python process would fail to import this `module:Class`."""
    return name.startswith("__main__:") or name in _UNLISTED
