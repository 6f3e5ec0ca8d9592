"""Helpers for showing a run's metrics to people."""

from collections.abc import Mapping
from typing import Any

SCORED_AT_SITES = ("site_test_", "site_val_")
SCORED_ON = ("test_", "val_", *SCORED_AT_SITES)  # the prefixes of evaluation metrics' names
OF_PLUGINS = ("attack_", "backdoor_", "query_", "observer_")  # and of what attacks, queries and observers report


def chose_alone(summary: Mapping[str, Any]) -> int:
    """Count the sites in the results of `umbel.adapt` that chose a model trained on their own data alone."""
    return sum(site.get("chosen") == "alone" for site in summary["sites"].values())


def spread_text(mean: float | None, deviation: float | None) -> str:
    """Format a mean and its standard deviation for a table, as in "0.9132 ± 0.012". A missing mean gives ""."""
    if mean is None:
        return ""
    return (f"{mean:,.0f}" if abs(mean) >= 1e4 else f"{mean:.4g}") + (f" ± {deviation:.2g}" if deviation else "")
