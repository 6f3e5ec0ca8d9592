"""State that a plug-in keeps on itself, as one had to before Umbel handed it a place for state."""

import json
from collections import deque
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from umbel.common.model.layout import digest
from umbel.common.protocol.binary import to_bytes
from umbel.common.storage.state import State

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def capture(plugin: BaseModel) -> State:
    """Return the plug-in's private attributes and cached properties. One that can't be saved stands as None."""
    cached = {name: value for name, value in vars(plugin).items() if name not in type(plugin).model_fields}
    captured: State = {}
    for name, value in {**cached, **(plugin.__pydantic_private__ or {})}.items():
        try:
            captured[name] = _encode(value)
        except TypeError:
            captured[name] = None
    return captured


def restore(plugin: BaseModel, captured: State, device: torch.device) -> list[str]:
    """Put back what `capture` took, and return the names of the attributes that it could not take."""
    private = plugin.__pydantic_private__ or {}
    for name, tree in captured.items():
        if tree is not None:
            home = plugin.__pydantic_private__ if name in plugin.__private_attributes__ else vars(plugin)
            assert home is not None
            home[name] = _decode(tree, home.get(name), device)
    return sorted(name for name in {*private, *captured} if captured.get(name) is None)


def fingerprint(plugin: BaseModel) -> str:
    """Return text that changes whenever one of the plug-in's private attributes does."""
    private = {name: tree for name, tree in capture(plugin).items() if name in plugin.__private_attributes__}
    return json.dumps(private, default=lambda tensor: digest([to_bytes(tensor)]).hex())


def _encode(value: Any) -> list[Any]:
    if value is None or type(value) in (bool, int, float, str):
        return ["plain", value]
    if isinstance(value, Tensor):
        return ["tensor", value, value.device.type == "cpu"]
    if isinstance(value, np.ndarray | np.generic):
        return ["array", torch.from_numpy(np.array(value)), isinstance(value, np.generic)]
    if isinstance(value, torch.Generator):
        return ["generator", value.get_state(), value.device.type == "cpu"]
    if isinstance(value, dict):
        return ["dict", [[_encode(key), _encode(item)] for key, item in value.items()]]
    if type(value) is deque:
        return ["deque", list(map(_encode, value)), value.maxlen]
    if type(value) in _COLLECTIONS.values():
        return [type(value).__name__, list(map(_encode, value))]
    raise TypeError(type(value).__name__)


def _decode(tree: list[Any], fresh: Any, device: torch.device) -> Any:
    """`fresh` is the value that a new plug-in has in this place, from which a dict takes its kind."""
    match tree:
        case ["plain", value]:
            return value
        case ["tensor", tensor, on_cpu]:
            return tensor if on_cpu else tensor.to(device)
        case ["array", tensor, scalar]:
            return tensor.numpy()[()] if scalar else tensor.numpy()
        case ["generator", state, on_cpu]:
            return torch.Generator("cpu" if on_cpu else device).set_state(state)
        case ["dict", pairs]:
            mapping = fresh if isinstance(fresh, dict) else {}
            mapping.clear()
            for key, item in pairs:
                mapping[_decode(key, None, device)] = _decode(item, None, device)
            return mapping
        case ["deque", items, longest]:
            return deque((_decode(item, None, device) for item in items), longest)
    return _COLLECTIONS[tree[0]](_decode(item, None, device) for item in tree[1])
