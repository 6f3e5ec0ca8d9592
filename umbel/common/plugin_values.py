"""Checks of the state and the metrics that a user's class hands back, with errors that name the class."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from umbel.common.errors import UsageError


def named_tensors(values: Any, source: str, device: torch.device) -> dict[str, Tensor]:
    """Return copies of a dict's values as tensors on `device`. `source` says where the dict came from, for an error."""
    if not isinstance(values, Mapping) or not all(
        isinstance(name, str) and isinstance(value, Tensor | int | float) for name, value in values.items()
    ):
        raise UsageError(f"{source} must be a dict from names to tensors or numbers.", code="not-named-tensors")
    return {
        name: value.detach().to(device, copy=True) if isinstance(value, Tensor) else _tensor(value, device)
        for name, value in values.items()
    }


def named_numbers(values: Any, source: str, prefix: str = "") -> dict[str, float]:
    """Return a dict of metrics as plain numbers, with `prefix` before each name. `source` says where it came from."""
    if not isinstance(values, Mapping):
        raise UsageError(f"{source} must be a dict from names to numbers.", code="not-named-numbers")
    numbers = {}
    for name, value in values.items():
        try:
            numbers[f"{prefix}{name}"] = float(value.detach() if isinstance(value, Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"{source} has {name!r}, which is not one number. Give each entry of a vector a name of its own.",
                code="metric-not-a-number",
            ) from None
    return numbers


def _tensor(number: float, device: torch.device) -> Tensor:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device=device)
