"""Rounding means and deviations to the digits that they bear."""

import math
import statistics
from collections.abc import Sequence

_MOST_DIGITS = 4
_PLAIN = range(-5, 9)  # the powers of ten that are written without an exponent

Spread = tuple[float | None, float | None]  # a mean and its standard deviation


def rounded(column: Sequence[Spread], *, counts: bool = False) -> list[str]:
    """Format a column as `mean ± deviation`, with enough decimals to give the median deviation two digits.

    One run that has diverged must not cost the others their digits, so every mean keeps at least two. A column of
    `counts`, such as rounds, has no decimals if its means are whole.
    """
    means = [abs(mean) for mean, _ in column if mean] or [1]
    deviations = [deviation for _, deviation in column if deviation]
    decimals = _MOST_DIGITS - 1 - _magnitude(statistics.median_low(means))
    decimals = min(decimals, 1 - _magnitude(statistics.median_low(deviations))) if deviations else decimals - 1
    is_whole = counts and all(each % 1 == 0 for each in means)
    texts = []
    for mean, deviation in column:
        magnitude = _magnitude(abs(mean)) if mean else 0
        own = 0 if is_whole else max(0, decimals, 1 - magnitude if mean else 0)
        form = f".{own}f" if magnitude in _PLAIN else ".2e"
        texts.append(
            " ± ".join(format(each, form) for each in (mean, deviation) if mean is not None and each is not None)
        )
    return texts


def _magnitude(value: float) -> int:
    return math.floor(math.log10(value))
