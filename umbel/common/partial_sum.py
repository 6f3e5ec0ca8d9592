"""What a simulation's worker hands back in place of its sites' updates: one sum of them all."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass
class PartialSum:
    """The weighted sum of some sites' updates, which the server merges into the round's.

    Attributes:
        updates: The sum, in float64. Under client-level privacy each update in it is clipped, and has the weight 1.
        terms: The weighted sums of what the algorithm's `server_receive` returned, each with the sum of its weights.
        sites: The sites whose updates are in the sum.
        weight: The sum of their weights.
    """

    updates: Tensor
    terms: dict[str, tuple[Tensor, float]] = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)
    weight: float = 0

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields with arrays in place of tensors, which would be pickled slowly and with their device."""
        terms = {name: (term.cpu().numpy(), weight) for name, (term, weight) in self.terms.items()}
        return vars(self) | {"updates": self.updates.cpu().numpy(), "terms": terms}

    def __setstate__(self, state: dict[str, Any]) -> None:
        terms = {name: (writable(term), weight) for name, (term, weight) in state["terms"].items()}
        vars(self).update(state, updates=writable(state["updates"]), terms=terms)


def writable(array: NDArray[np.floating]) -> Tensor:
    """Return an unpickled array as a tensor, with a copy only if it is read-only, as Ray's are."""
    return torch.from_numpy(np.require(array, requirements="W"))


class Summed(NamedTuple):
    """Travels beside the reply of a simulated site whose update is in a partial sum, and so not in the reply.

    Attributes:
        omitted: The bytes that the update would have added to the reply, which count as traffic.
        total: The partial sum. It comes with the reply of one of its sites.
        copy: The site's decoded update, if the run has observers. It is only shown to them, so they change no bit.
    """

    omitted: int
    total: PartialSum | None = None
    copy: NDArray[np.floating] | None = None


class SiteReply(NamedTuple):
    """A site's encoded reply. A real site's has nothing `summed`."""

    raw: bytes
    summed: Summed | None = None
