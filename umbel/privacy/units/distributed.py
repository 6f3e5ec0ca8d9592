"""Distributed noise (Kairouz, Liu and Steinke 2021): each site adds a share, and only the masked sum is private.

A site projects and clips each unit's update, adds those up, rotates the sum and rounds it to steps of clip / S. In d
dimensions one unit then moves it by at most D = S + sqrt(d) steps. Every site adds a discrete Gaussian of deviation
z D / sqrt(h), so any sum with h honest sites in it has the noise multiplier z.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from umbel.common.config.schema import Config
from umbel.common.errors import UsageError
from umbel.common.round import Fact
from umbel.privacy.base import LocalWork, Privacy, RunFact
from umbel.privacy.budget import UNCOVERED_SCORES, Budget, RunLog
from umbel.privacy.discrete_gaussian import MAX_DEVIATION, discrete_gaussian
from umbel.privacy.ledger import Ledger
from umbel.privacy.mechanism import Mechanism, PrivateSum
from umbel.privacy.randomness import SecureGenerator
from umbel.privacy.secure_sum.numbers import Format
from umbel.privacy.secure_sum.thresholds import Thresholds
from umbel.privacy.terms import Gap
from umbel.privacy.units.provider import ProviderPrivacy, SiteBudget, listed

_FINENESS = 64  # S over sqrt(d), so that rounding costs a 64th more noise
_LEAST_DEVIATION = 4  # steps. A sum of such discrete Gaussians differs from one by under 1e-60 an entry.
_HEADROOM = 6  # deviations of the whole sum in half the modulus


class IntegerNoise(NamedTuple):
    """The public numbers of a site's share. All but `step` are in steps."""

    step: float
    clip: int  # S
    sensitivity: int  # D
    deviation: int


class DistributedPrivacy(Privacy):
    """What both units have in common. A subclass yields the deltas of a site's units."""

    shares_noise: ClassVar[bool] = True
    noise_at_site: ClassVar[bool] = True
    published: ClassVar[frozenset[RunFact]] = frozenset({"sample"})

    @property
    def mechanism(self) -> Mechanism:
        return replace(super().mechanism, honest=Thresholds.of(self.config).honest, unit=self.unit)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"uplink.error_feedback": False, "privacy.accountant": "rdp"}

    def noise(self, size: int) -> IntegerNoise:
        mechanism = self.mechanism
        root = math.isqrt(size - 1) + 1
        sensitivity = (_FINENESS + 1) * root
        deviation = math.ceil(mechanism.noise_multiplier * sensitivity / math.sqrt(mechanism.honest))
        if deviation > MAX_DEVIATION:
            raise UsageError(
                f"A noise multiplier of {mechanism.noise_multiplier:g} on {size} numbers is more than distributed "
                "noise can draw exactly, and would leave nothing of an update. Raise privacy.epsilon."
            )
        steps = _FINENESS * root
        return IntegerNoise(mechanism.clip / steps, steps, sensitivity, max(_LEAST_DEVIATION, deviation))

    def format(self, size: int) -> Format:
        """Return a format with room for every site's noise, and for twice the expected units all pulling one way."""
        noise = self.noise(size)
        sites = self.config.clients.cohort
        signal = 2 * sites * self.divisor * noise.clip / math.sqrt(size)
        half = _HEADROOM * math.hypot(noise.deviation * math.sqrt(sites), signal)
        return Format(min(64, 1 + math.ceil(math.log2(half))), noise.step)

    def at_client(self, work: LocalWork) -> Tensor:
        """Return the site's noised integers."""
        mapping = work.round_map
        assert mapping is not None
        noise = self.noise(mapping.size)
        generator = SecureGenerator(work.key, "noise")
        clipped = PrivateSum(self.mechanism, generator, torch.empty(mapping.count))
        with work.on_data():
            for delta in self.deltas(work):
                clipped.add(mapping.project(delta))  # the server picks the map, so the clip comes after it
        integers = mapping.rotate(clipped.total).div_(noise.step).round_().long()
        share = discrete_gaussian(generator, mapping.size, noise.deviation)
        return integers.add_(torch.from_numpy(share))

    @abstractmethod
    def deltas(self, work: LocalWork) -> Iterator[Tensor]: ...


class DistributedProviderPrivacy(DistributedPrivacy, ProviderPrivacy):
    """A site samples its providers in secret, and trains and clips each by itself."""

    def deltas(self, work: LocalWork) -> Iterator[Tensor]:
        return self.sampled_deltas(work)

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return SharedProviderBudget(config, self.mechanism, run, open_ledger())


class DistributedClientPrivacy(DistributedPrivacy):
    """A site clips its whole update. The server knows whom it asks, so that sampling earns no credit."""

    unit: ClassVar[str] = "client"
    satisfies: ClassVar[frozenset[str]] = frozenset({"none", "client"})
    leaves_site: ClassVar[frozenset[Fact]] = frozenset({"presence"})
    hides_part_of_site: ClassVar[bool] = False

    def deltas(self, work: LocalWork) -> Iterator[Tensor]:
        return work.train_site_hiding_errors()

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return SharedClientBudget(config, self.mechanism, run, open_ledger())


class SharedProviderBudget(SiteBudget):
    """Each site pays for each attempt in which it is asked to train, whoever survives it."""

    def _describe(self, spent: str, method: str, uncovered: str) -> list[str]:
        first, *rest = super()._describe(spent, method, uncovered)
        return [first, self._assumption(), *rest]

    def _assumption(self) -> str:
        limits = Thresholds.of(self._config)
        return (
            f"The noise is distributed. That figure assumes that at most {limits.colluders} site(s) collude with the "
            f"server, so that every sum of at least {limits.threshold} sites holds the noise of {limits.honest} "
            f"honest ones. If all the others colluded, a site's own share would give it {self._alone()}."
            + " A site knows its own share, so the figure doesn't hold against another site."
            * (not limits.colluders)
        )

    def _alone(self) -> str:
        return self._spent(self._mechanism.cost().enforced(self._mechanism.unit))


class SharedClientBudget(SharedProviderBudget):
    """The same account, for a unit that is the whole site."""

    def _describe(self, spent: str, method: str, uncovered: str) -> list[str]:
        gaps = self._assurances.gaps
        adversary = "It holds against a server that follows the protocol, and anyone who sees the traffic or the model."
        if short := sorted(
            {site for gap in (Gap.POLICY, Gap.PEERS, Gap.POOLED, Gap.VOID) for site in gaps.get(gap, [])}
        ):
            adversary += (
                f" A server that cheats could learn more of {listed(short)}. To stop that, a site needs data of its "
                "own, a pinned roster, and a policy with a total epsilon that isn't void."
            )
        else:
            total, delta = self._assurances.largest_budget
            adversary += (
                " Every site says that it holds a server that cheats to its total over all runs, which is at most "
                f"epsilon {total:g} at delta {delta:g}."
            )
        return [
            f"Client-level differential privacy: {spent} at the worst site ({method}). The unit is all of one site's "
            "data, against an update of zero. That the site takes part is public.",
            self._assumption(),
            adversary,
            f"Not covered: {UNCOVERED_SCORES}; how long a site takes to answer, and whether its data loads at all; "
            f"{uncovered}; other runs, which each site's ledger adds up.",
        ]
