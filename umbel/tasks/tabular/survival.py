"""Cox's partial likelihood, with Efron's handling of ties, and Harrell's concordance index."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def cox_loss(risks: Tensor, times: Tensor, events: Tensor) -> Tensor:
    """Return the negative log partial likelihood over the number of rows. The risk sets hold only these rows."""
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


def concordance(risks: NDArray[Any], times: NDArray[Any], events: NDArray[Any]) -> float | None:
    """Return the share of comparable pairs in which the earlier event has the higher risk, or None with no such pair.

    A row that is censored at the time of an event outlived it. Equal risks count half.
    """
    died = events.astype(bool)
    later = len(times) - np.sort(times).searchsorted(times[died], "right")
    censored = np.sort(times[~died])
    pairs = int((later + censored.searchsorted(times[died], "right") - censored.searchsorted(times[died])).sum())
    if not pairs:
        return None
    concordant, discordant = (_outlived_by_lower(sign * risks, times, died) for sign in (1, -1))
    return (pairs + concordant - discordant) / (2 * pairs)


def _outlived_by_lower(risks: NDArray[Any], times: NDArray[Any], died: NDArray[np.bool_]) -> int:
    """Count the pairs of an event and a row of lower risk that outlived it, a bit of the risks' ranks at a time."""
    order = np.lexsort((-risks, died, -times))  # whoever outlived a row comes before it; tied events never count
    ranks = np.unique(risks, return_inverse=True)[1][order]
    died = died[order]
    total = 0
    for bit in range(int(ranks.max()).bit_length()):
        alike = np.argsort(ranks >> (bit + 1), kind="stable")
        prefixes = ranks[alike] >> (bit + 1)
        lower = (ranks[alike] >> bit) & 1 == 0
        before = lower.cumsum() - lower
        total += int((before - before[prefixes.searchsorted(prefixes)])[~lower & died[alike]].sum())
    return total
