"""Helpers for showing a run's metrics to people."""

from collections.abc import Mapping
from typing import Any

SCORED_ON = ("test_", "val_", "site_test_", "site_val_")  # how the names of a task's scores begin


def chose_alone(summary: Mapping[str, Any]) -> int:
    """Count the sites in adaptation.json that kept the model that they trained alone."""
    return sum(site.get("chosen") == "alone" for site in summary["sites"].values())


def spread_text(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return ""
    return (f"{mean:,.0f}" if abs(mean) >= 1e4 else f"{mean:.4g}") + (f" ± {deviation:.2g}" if deviation else "")
