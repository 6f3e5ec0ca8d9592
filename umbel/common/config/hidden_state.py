"""Refusing a plug-in that keeps state in its attributes, which sites would share and a resume would lose."""

import io
import pickle
from functools import cached_property
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from umbel.common.errors import UsageError
from umbel.common.model.layout import digest
from umbel.common.wire.binary import to_bytes

_PLAIN = (type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset)


class AttributeGuard:
    """Checks that a plug-in's private attributes and cached properties keep the values that they began with."""

    def __init__(self, plugin: BaseModel, remedy: str) -> None:
        """Record the attributes of a plug-in before its first use. `remedy` tells its author where to keep state."""
        self._plugin = plugin
        self._remedy = remedy
        self._first = self._fingerprints()

    def check(self) -> None:
        """Raise `UsageError` if any of the plug-in's attributes has changed since the guard was made."""
        kind = type(self._plugin)
        for name, fingerprint in self._fingerprints().items():
            if name not in self._first and isinstance(cached := getattr(kind, name, None), cached_property):
                # The plug-in may have changed the value since it was first read, so it is worked out afresh.
                self._first[name] = _fingerprint(cached.func(self._plugin))
            if fingerprint != self._first.get(name):
                raise UsageError(
                    f"{kind.__name__} changes self.{name}, which a resume would lose. {self._remedy} "
                    "A mere cache belongs in a function with functools.cache.",
                    code="state-on-self",
                )

    def _fingerprints(self) -> dict[str, bytes]:
        plugin = self._plugin
        attributes = {**vars(plugin), **(plugin.__pydantic_private__ or {})}
        fields = type(plugin).model_fields
        return {
            name: _fingerprint(value)
            for name, value in attributes.items()
            if name not in fields or isinstance(value, dict | list | set)  # such a field can be changed in place
        }


def _fingerprint(value: object) -> bytes:
    """Return a digest of an object's contents, so that a change in place can be detected later."""
    stream = io.BytesIO()
    _ContentPickler(stream).dump(value)
    return digest([stream.getvalue()])


class _ContentPickler(pickle.Pickler):
    """A pickler that serialises any object by its contents, to be hashed. Its output is never unpickled."""

    def persistent_id(self, value: Any) -> str | None:
        """Return stand-in text for a value that pickle would refuse or write by its address, and None for any other."""
        if type(value) in _PLAIN:
            return None
        if isinstance(value, torch.Generator):
            value = value.get_state()
        if isinstance(value, Tensor):
            dense = value.detach().to_dense()
            return f"{dense.dtype} {tuple(dense.shape)} {digest([to_bytes(dense)]).hex()}"
        if callable(value) and hasattr(value, "__qualname__"):  # a class or a function, which may be a local one
            return str(value.__qualname__)
        try:
            value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception:  # a lock, a file or a library's handle, whose contents can't be seen
            return type(value).__qualname__
        return None
