"""Upgrading the aggregator's part of a checkpoint that holds a plug-in's own attributes."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def upgrade_aggregator(stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """Upgrade an old checkpoint's aggregator by moving the Python attributes that it saved into its `state` of tensors.

    `stored` is None for a checkpoint that has no aggregator. It is not modified.

    Each value becomes a tensor under the expression that reached it, such as `_velocity`, `_sums['a']` or `past[0]`,
    so that a plug-in that is rewritten to read `current.state` resumes exactly. A number becomes a tensor without
    dimensions, a text its UTF-8 bytes, and a `torch.Generator` its state. None and empty collections leave no entry.
    One aggregator served both the parameters and the buffers, so each of the two states gets a copy. If a name is
    taken in either, the attribute gets `self.` in front of it.

    The result's `moved` lists the attributes, so that the resumed run can tell the user where they are.
    """
    if stored is None:
        return {"state": {"parameters": {}, "buffers": {}}}
    states = {kind: dict(state) for kind, state in stored["state"].items()}
    taken = {name for state in states.values() for name in state}
    moved = []
    for attribute, tree in stored.get("attributes", {}).items():
        name = attribute
        while any(key in taken for key, _ in _tensors(name, tree)):
            name = f"self.{name}"
        if tensors := dict(_tensors(name, tree)):
            moved.append(name)
            for state in states.values():
                state.update({key: tensor.clone() for key, tensor in tensors.items()})
    return {"state": states, "moved": moved} if moved else {"state": states}


def _tensors(name: str, tree: list[Any] | None) -> Iterator[tuple[str, Tensor]]:
    """Convert an aggregator's attribute from an old checkpoint into tensors, and yield each with its name.

    `tree` is the stored value, as `[kind, contents, ...]`, or None if it was not saved.
    """
    match tree:
        case ["tensor" | "array" | "generator", tensor, _]:
            yield name, tensor
        case ["plain", bool(value)]:
            yield name, torch.tensor(value)
        case ["plain", float(value)]:
            yield name, torch.tensor(value, dtype=torch.float64)
        case ["plain", int(value)] if -(2**63) <= value < 2**63:
            yield name, torch.tensor(value)
        case ["plain", str() | int() as value]:  # an integer that is too large for a tensor is kept as its digits
            yield name, torch.tensor(list(str(value).encode(errors="surrogatepass")), dtype=torch.uint8)
        case ["dict", pairs]:
            for key, item in pairs:
                yield from _tensors(f"{name}[{_key(key)!r}]", item)
        case ["list" | "tuple" | "set" | "deque", items, *_]:
            for index, item in enumerate(items):
                yield from _tensors(f"{name}[{index}]", item)


def _key(tree: list[Any]) -> object:
    """Convert a dict key that an old checkpoint stored as `[kind, contents]` back into plain Python values."""
    kind, contents = tree[:2]
    if kind == "tuple":
        return tuple(map(_key, contents))
    return contents.tolist() if isinstance(contents, Tensor) else contents
