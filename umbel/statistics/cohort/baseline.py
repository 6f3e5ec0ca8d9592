"""One variable of the baseline table, from its sums in each group."""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from umbel.statistics.cohort.models import Characteristic, Share, Summary
from umbel.statistics.cohort.outline import Variable
from umbel.statistics.cohort.survival import Counts, Floats

UNNAMED = "(other)"  # the levels that no site has for enough patients to name them


def characteristic(variable: Variable, sums: Floats, rows: Counts, least: int) -> Characteristic:
    """Return a variable's summaries. `sums` and `rows` have a row for each group, and a last one for no group.

    A level is withheld if its count in some group is over zero and under `least`, as a secure sum's total can be.
    """
    if variable.kind == "number":
        overall, *groups = (
            _number(own, size, variable.centre)
            for own, size in zip([sums.sum(0), *sums], [rows.sum(), *rows], strict=True)
        )
        pairs = itertools.combinations([each for each in groups[:-1] if each.count], 2)
        differences = [_number_difference(*pair) for pair in pairs]
    else:
        if variable.kind == "binary":
            labels, counts = ["0", "1"], np.rint([sums[:, 0] - sums[:, 1], sums[:, 1]]).T.astype(np.int64)
        else:
            width = len(variable.levels) + bool(sums[:, -1].any())
            labels, counts = [*variable.levels, UNNAMED][:width], sums[:, :width].astype(np.int64)
        hidden = _hidden_levels(counts, least)
        overall, *groups = (
            _levels(labels, own, size, hidden)
            for own, size in zip([counts.sum(0), *counts], [rows.sum(), *rows], strict=True)
        )
        shares = [] if hidden else [own / own.sum() for own in counts[:-1] if own.any()]
        differences = [_level_difference(*pair) for pair in itertools.combinations(shares, 2)]
    defined = bool(differences) and all(map(math.isfinite, differences))
    return Characteristic(
        name=variable.name,
        kind="number" if variable.kind == "empty" else variable.kind,
        overall=overall,
        groups=groups if rows[-1] and len(rows) > 1 else groups[:-1],
        smd=statistics.fmean(differences) if defined else None,
        largest_smd=max(differences) if defined else None,
    )


def _number(sums: Floats, rows: int, centre: float) -> Summary:
    count, total, squares = round(sums[0]), sums[1], sums[2]
    if not count:
        return Summary(count=0, missing=int(rows))
    spread = squares - total**2 / count
    if spread < 1e-13 * squares:  # only rounding is left of a constant column
        spread = 0
    std = math.sqrt(spread / (count - 1)) if count > 1 else None
    return Summary(count=count, missing=int(rows - count), mean=centre + total / count, std=std)


def _levels(labels: Sequence[str], counts: Counts, rows: int, hidden: Sequence[int]) -> Summary:
    filled = int(counts.sum())
    levels = {
        label: None if place in hidden else Share(count=int(count), percent=100 * count / filled if filled else None)
        for place, (label, count) in enumerate(zip(labels, counts, strict=True))
    }
    return Summary(count=filled, missing=int(rows - filled), levels=levels)


def _hidden_levels(counts: Counts, least: int) -> list[int]:
    """Return the levels with a small count, and enough of the next rarest that the margins don't show that count."""

    def are_few(numbers: Counts) -> bool:
        return bool(((numbers > 0) & (numbers < least)).any())

    hidden = [level for level in range(counts.shape[1]) if are_few(counts[:, level])]
    for level in counts.sum(0).argsort(kind="stable").tolist():
        if level not in hidden and are_few(counts[:, hidden].sum(1)):
            hidden.append(level)
    return hidden


def _number_difference(one: Summary, other: Summary) -> float:
    """Return the difference of two means over the root of the mean of the two variances."""
    if one.mean is None or other.mean is None or one.std is None or other.std is None:
        return math.nan
    if not (scale := math.sqrt((one.std**2 + other.std**2) / 2)):
        return 0.0 if math.isclose(one.mean, other.mean) else math.inf
    return abs(one.mean - other.mean) / scale


def _level_difference(one: Floats, other: Floats) -> float:
    """Return the Mahalanobis distance of two groups' shares of the levels (Yang and Dalton 2012)."""
    if not (one * other).any():  # groups that have no level in common are infinitely far apart
        return math.inf
    covariance = sum(np.diag(shares) - np.outer(shares, shares) for shares in (one, other)) / 2
    difference = one - other
    return math.sqrt(abs(float(difference @ np.linalg.pinv(covariance, 1e-12, hermitian=True) @ difference)))
