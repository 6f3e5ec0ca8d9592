"""Cox's partial likelihood, with Efron's handling of ties, and Harrell's concordance index."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from umbel.metrics.scores import Scores
from umbel.metrics.terms import Array, Arrays, Terms, estimates, mean_terms

_WITHIN_SITES = "c_index_within_sites"


def survival_scores(risks: Array, times: Array, events: Array) -> Scores:
    """Return the Cox loss and the C-index of one site's rows, from their log hazards, durations and event flags."""
    terms = _PairTerms({f"mean/{_WITHIN_SITES}": _pair_counts(risks, times, events)})
    loss = float(cox_loss(*map(torch.from_numpy, (risks, times, events))))
    return Scores({"loss": loss, "c_index": estimates(terms.sums())[_WITHIN_SITES].value}, terms, outcomes=events)


class _PairTerms(Terms):
    """Each row's counts of concordant and comparable pairs, from which the C-index is pooled over sites.

    Pairs of rows at different sites can't be counted.
    """

    # The Cox loss grows with the number of rows, so there is no true value for an interval to cover.
    pooled_names: ClassVar[Mapping[str, str]] = {"c_index": _WITHIN_SITES, "loss": ""}

    def influences(self, pooled: Arrays, patients: Array) -> tuple[Array, Arrays]:
        """Return each row's cluster and how far the row moves the C-index, for the confidence interval.

        The values are twice those for a plain mean, since each pair is counted at both of its rows.
        """
        clusters, found = super().influences(pooled, patients)
        return clusters, {name: 2 * rows for name, rows in found.items()}


def cox_loss(risks: Tensor, times: Tensor, events: Tensor) -> Tensor:
    """Return Cox's negative log partial likelihood, divided by the number of rows. Risk sets hold only these rows."""
    _, groups, sizes = torch.unique(-times, return_inverse=True, return_counts=True)  # the latest time first
    order = groups.argsort(stable=True)
    groups = groups[order]
    risks = risks.double()[order]
    died = events[order].bool()
    at_risk = risks.logcumsumexp(0)[sizes.cumsum(0) - 1]  # the logarithm of each time's risk set
    groups = groups[died]
    deaths = torch.bincount(groups, minlength=len(sizes))
    tied_share = torch.zeros_like(at_risk).index_add(0, groups, (risks[died] - at_risk[groups]).exp())
    rank = torch.arange(len(groups), device=groups.device) - (deaths.cumsum(0) - deaths)[groups]
    denominators = at_risk[groups] + torch.log1p(-rank.double() / deaths[groups] * tied_share[groups])
    return (denominators - risks[died]).sum() / len(risks)


def _pair_counts(risks: Array, times: Array, events: Array) -> Array:
    """Return for each row twice the number of concordant pairs that it is in, and twice that of comparable pairs.

    A pair is comparable if one row is known to have outlived the other, as a row censored at the time of an event has.
    The pair is concordant if the earlier event has the higher risk, and counts half if the risks are equal.
    """
    died = events.astype(bool)
    ends = 2 * np.unique(times, return_inverse=True)[1] + ~died  # a row outlived every event with a lower number
    outlived_by = len(ends) - np.sort(ends).searchsorted(ends, "right")
    pairs = died * outlived_by + np.sort(ends[died]).searchsorted(ends)
    concordant, discordant = (_outlived_by_lower(sign * risks, ends, died) for sign in (1, -1))
    return mean_terms(pairs + concordant - discordant, 2 * pairs)


def _outlived_by_lower(risks: Array, ends: Array, died: Array) -> Array:
    """Count each row's concordant pairs for the C-index: those in which the row with the earlier event is riskier.

    Each pair is counted at the highest binary digit in which its risks' ranks differ, so no table of all pairs is made.
    """
    order = np.lexsort((-risks, -ends))  # whoever outlived a row comes before it; tied events never count
    ranks = np.unique(risks, return_inverse=True)[1]
    counts = np.zeros(len(risks), np.int64)
    for bit in range(int(ranks.max()).bit_length()):
        rows = order[np.argsort(ranks[order] >> (bit + 1), kind="stable")]
        prefixes = ranks[rows] >> (bit + 1)
        lower = (ranks[rows] >> bit) & 1 == 0
        higher_event = ~lower & died[rows]
        before = lower.cumsum() - lower
        so_far = higher_event.cumsum()
        lower_before = before - before[prefixes.searchsorted(prefixes)]
        events_after = so_far[prefixes.searchsorted(prefixes, "right") - 1] - so_far
        counts[rows] += np.where(lower, events_after, higher_event * lower_before)
    return counts
