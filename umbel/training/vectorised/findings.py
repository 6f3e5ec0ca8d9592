"""What the probe learns of a model, and a stack needs to know."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from umbel.common.errors import UmbelError


class Unsuited(UmbelError):
    """A stack has met something that it can't compute as the plain loop would."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """It holds only plain values, since one process probes and tells the workers."""

    size: int = 2  # the most jobs in a stack
    # The weights that only `F.linear` reads, each with the rows that it is given for one example.
    linear: Mapping[str, int] = field(default_factory=dict)
    job_by_job: frozenset[str] = frozenset()  # the names of the torch functions that run for each job in turn
    draws_elsewhere: bool = False  # whether `Task.batch` or the algorithm draws random numbers
