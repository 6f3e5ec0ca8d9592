"""Digests of how a user's task defines its model, which show later whether stored weights still fit the code.

Only code that building, feeding or scoring the model can reach counts. So a comment, a docstring or a new `predict`
method leaves the digests as they were.
"""

import dis
import inspect
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import nn

from umbel.common.code_digests import is_library, nested_code, short_digest
from umbel.tasks import TASKS, Task

_TASK_METHODS = ("build_model", "rows", "load", "batch", "loss", "score", "evaluate", "metric_sums", "logits")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def model_definition(task: Task, model: nn.Module) -> dict[str, str]:
    """Return digests of the `layers` of a user's model and of the `code` that runs it, or {} for a built-in task.

    Two results are comparable only if their `versions` agree, since Python's bytecode and the way in which PyTorch
    prints a layer both change between versions.
    """
    if TASKS.is_builtin(type(task)):
        return {}
    layers = ""
    with suppress(Exception):  # a layer that can't print itself must not stop a run
        layers = re.sub(r"0x[0-9a-f]+", "", repr(model))
    layer_classes = list(dict.fromkeys(map(type, model.modules())))
    walk = _CodeWalk(type(task), layer_classes)
    starts = [getattr(type(task), name, None) for name in _TASK_METHODS]
    return {
        "versions": f"python {sys.version_info.major}.{sys.version_info.minor}, torch {torch.__version__}",
        "layers": short_digest([layers.encode(errors="replace")]),
        "code": short_digest(part.encode(errors="replace") for part in walk.parts((*starts, *layer_classes))),
    }


class _CodeWalk:
    """Finds the user's functions and constants that a task's model depends on, to hash them and so detect changes."""

    def __init__(self, task_class: type, layer_classes: list[type]) -> None:
        self._package = task_class.__module__.partition(".")[0]
        self._attributes: list[Any] = []  # the namespaces in which a name after a dot is looked up
        for kind in (task_class, *layer_classes):
            self._attributes += map(vars, filter(self._is_users, kind.__mro__))

    def parts(self, starts: Iterable[Any]) -> Iterator[str]:
        """Yield, as text to hash, the bytecode and constants of `starts` and of all the user's code that they reach."""
        seen: set[int] = set()
        due = deque(starts)
        while due:
            thing = due.popleft()
            if isinstance(thing, int | float | str):
                yield repr(thing)
            elif isinstance(thing, tuple):
                due += thing
            elif isinstance(thing, staticmethod | classmethod | property):
                due.append(thing.fget if isinstance(thing, property) else thing.__func__)
            elif inspect.isroutine(thing) or inspect.isclass(thing):
                thing = thing if inspect.isclass(thing) else inspect.unwrap(thing)
                if not self._is_users(thing):
                    yield getattr(thing, "__name__", "")
                elif id(thing) not in seen:
                    seen.add(id(thing))
                    if inspect.isclass(thing):
                        due += self._implicit_methods(thing)
                    elif inspect.isfunction(thing):
                        yield from map(_instructions, nested_code(thing.__code__))
                        due += self._used_by(thing)

    def _implicit_methods(self, kind: type) -> Iterator[Any]:
        """Yield the methods of a class that are called without being named: `forward`, `__getitem__` and the like."""
        for namespace in map(vars, filter(self._is_users, kind.__mro__)):
            self._attributes.append(namespace)
            for name, member in sorted(namespace.items()):
                if inspect.isfunction(member) and (name == "forward" or name.startswith("__")):
                    yield member

    def _used_by(self, function: Any) -> Iterator[Any]:
        """Yield a function's default arguments, its closure's values, and whatever each name in it may refer to."""
        yield function.__defaults__, *(function.__kwdefaults__ or {}).values()
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                yield cell.cell_contents
        names = [name for code in nested_code(function.__code__) for name in code.co_names]
        modules = filter(self._is_users, filter(inspect.ismodule, map(function.__globals__.get, names)))
        for namespace in (function.__globals__, *map(vars, modules), *self._attributes):
            yield from map(namespace.get, names)

    def _is_users(self, thing: Any) -> bool:
        """Return whether a module, class or function is in the task's own package, or outside installed libraries."""
        name = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None) or ""
        if name.partition(".")[0] == self._package:
            return True
        file = getattr(sys.modules.get(name), "__file__", None)
        return name == "__main__" or (isinstance(file, str) and not _is_library_file(file))


_is_library_file = cache(is_library)


@cache
def _instructions(code: CodeType) -> str:
    """Return a function's bytecode as text, without the offsets and line numbers that a comment or docstring shifts."""
    found = []
    for each in dis.get_instructions(code):
        value = None if each.opcode in _JUMPS or isinstance(each.argval, CodeType) else each.argval
        if each.opname not in ("NOP", "EXTENDED_ARG"):
            found.append((each.opname, sorted(map(repr, value)) if isinstance(value, frozenset) else value))
    return repr(found)
