"""Numbers as people read them."""


def spread_text(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return ""
    return (f"{mean:,.0f}" if abs(mean) >= 1e4 else f"{mean:.4g}") + (f" ± {deviation:.2g}" if deviation else "")
