"""A run's figures as people read them."""

SCORED_ON = ("test_", "val_", "site_test_", "site_val_")  # how the names of a task's scores begin


def spread_text(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return ""
    return (f"{mean:,.0f}" if abs(mean) >= 1e4 else f"{mean:.4g}") + (f" ± {deviation:.2g}" if deviation else "")
