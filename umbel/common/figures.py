"""A run's figures as people read them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

SCORED_ON = ("test_", "val_", "site_test_", "site_val_")  # how the names of a task's scores begin


def on_virtual_clock(rounds: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the `clock` of these lines of metrics.jsonl is another time than their `seconds` add up to."""
    wall = sum(line["seconds"] for line in rounds)
    return bool(rounds) and not math.isclose(rounds[-1]["clock"], wall, abs_tol=0.5, rel_tol=0.01)


def chose_alone(summary: Mapping[str, Any]) -> int:
    """How many sites in adaptation.json kept the model that they trained alone."""
    return sum(site.get("chosen") == "alone" for site in summary["sites"].values())


def spread_text(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return ""
    return (f"{mean:,.0f}" if abs(mean) >= 1e4 else f"{mean:.4g}") + (f" ± {deviation:.2g}" if deviation else "")
