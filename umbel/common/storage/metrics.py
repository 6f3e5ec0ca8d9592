"""Helpers for showing a run's metrics to people."""

import re
from collections.abc import Mapping
from typing import Any

SCORED_AT_SITES = ("site_test_", "site_val_")
USERS = "user_"  # begins the names of the metrics on held-out users
# The prefixes of evaluation metrics' names.
SCORED_ON = ("test_", "val_", *SCORED_AT_SITES, "user_test_", "user_val_")
IMAGINED_EPSILON = "imagined_epsilon"  # that of the deployment which privacy.noise_cohort imagines, and no guarantee
EPSILONS = ("epsilon", IMAGINED_EPSILON)
OF_PLUGINS = ("attack_", "backdoor_", "query_", "observer_")  # and of what attacks, queries and observers report


def is_user_detail(name: str) -> bool:
    """Return whether a metric is a statistic over held-out users, which a summary leaves to those users' own table."""
    return bool(re.match(r"user_(val|test)_(mean_|p\d+_|users$)", name))


def chose_alone(summary: Mapping[str, Any]) -> int:
    """Count the sites in the results of `umbel.adapt` that chose a model trained on their own data alone."""
    return sum(site.get("chosen") == "alone" for site in summary["sites"].values())


def spread_text(mean: float | None, deviation: float | None) -> str:
    """Format a mean and its standard deviation for a table, as in "0.9132 ± 0.012". A missing mean gives ""."""
    if mean is None:
        return ""
    return (f"{mean:,.0f}" if abs(mean) >= 1e4 else f"{mean:.4g}") + (f" ± {deviation:.2g}" if deviation else "")
