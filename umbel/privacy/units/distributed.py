"""Distributed noise (Kairouz, Liu and Steinke 2021): each site adds a share, and only the masked sum is private.

A site projects and clips each unit's update, adds those up, rotates the sum and rounds it to steps of clip / S. In d
dimensions one unit then moves it by at most D = S + sqrt(d) steps. Every site adds a discrete Gaussian of deviation
z D / sqrt(h), so any sum with h honest sites in it has the noise multiplier z.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from umbel.common.config.schema import Config
from umbel.common.errors import UsageError
from umbel.privacy.base import LocalWork, Privacy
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
    """The integer scale of one site's share of distributed privacy noise. `step` is the real value of the integer 1."""

    step: float
    clip: int  # S, the clipping norm in steps
    sensitivity: int  # D, the most steps by which one unit moves the rounded sum
    deviation: int  # of the share, in steps


class DistributedPrivacy(Privacy):
    """Privacy in which each site adds a share of the noise inside a secure sum. A subclass says what the unit is."""

    shares_noise = True
    noise_at_site = True
    published_facts = frozenset({"sample"})

    @property
    def mechanism(self) -> Mechanism:
        return replace(super().mechanism, honest=Thresholds.of(self.config).honest, unit=self.unit)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"uplink.error_feedback": False, "privacy.accountant": "rdp"}

    def noise(self, size: int) -> IntegerNoise:
        """Return the rounding step, clipping norm and noise deviation for a site's update of `size` numbers."""
        mechanism = self.mechanism
        root = math.isqrt(size - 1) + 1
        sensitivity = (_FINENESS + 1) * root
        deviation = math.ceil(mechanism.noise_multiplier * sensitivity / math.sqrt(mechanism.honest))
        if deviation > MAX_DEVIATION:
            raise UsageError(
                f"A noise multiplier of {mechanism.noise_multiplier:g} on {size} numbers is more than distributed "
                "noise can draw exactly, and would leave nothing of an update. Raise privacy.epsilon.",
                code="noise-too-wide",
            )
        steps = _FINENESS * root
        return IntegerNoise(mechanism.clip / steps, steps, sensitivity, max(_LEAST_DEVIATION, deviation))

    def format(self, size: int) -> Format:
        """Return the secure sum's fixed-point format, wide enough for the noise and for twice the expected updates."""
        noise = self.noise(size)
        sites = self.config.clients.cohort
        signal = 2 * sites * self.divisor * noise.clip / math.sqrt(size)
        half = _HEADROOM * math.hypot(noise.deviation * math.sqrt(sites), signal)
        return Format(min(64, 1 + math.ceil(math.log2(half))), noise.step)

    def at_client(self, work: LocalWork) -> Tensor:
        """Return the site's clipped update as the integers of the secure sum, with its share of the noise added."""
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
    def deltas(self, work: LocalWork) -> Iterator[Tensor]:
        """Yield the round's updates to clip: the whole site's, or one for each sampled provider (say, patient)."""


class DistributedProviderPrivacy(DistributedPrivacy, ProviderPrivacy):
    """Differential privacy for each provider, such as a patient, with the noise shared among sites in a secure sum."""

    deltas = ProviderPrivacy.deltas

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return SharedProviderBudget(config, self.mechanism, run, open_ledger())


class DistributedClientPrivacy(DistributedPrivacy):
    """Differential privacy for whole sites, each of which adds a share of the noise under secure aggregation.

    The server knows which sites it asks, so sampling them doesn't lower epsilon.
    """

    unit = "client"
    satisfies = frozenset({"none", "client"})
    leaves_site = frozenset({"presence"})
    hides_part_of_site = False

    def deltas(self, work: LocalWork) -> Iterator[Tensor]:
        return work.train_site_hiding_errors()

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return SharedClientBudget(config, self.mechanism, run, open_ledger())


class SharedProviderBudget(SiteBudget):
    """The server's tracker of each site's epsilon when the sites add shares of the noise under secure aggregation.

    A site is charged whenever it is asked to train, even if the sum then fails.
    """

    def _describe(self, spent: str, method: str, uncovered: str) -> list[str]:
        first, *rest = super()._describe(spent, method, uncovered)
        return [first, self._assumption(), *rest]

    def _assumption(self) -> str:
        """Return the paragraph on how many sites may collude, and what is left of the guarantee if all others do."""
        limits = Thresholds.of(self._config)
        alone = self._cost({self._mechanism.cost().enforced(self._mechanism.unit): self._reported()})
        text = (
            f"The noise is distributed. That epsilon assumes that at most {limits.colluders} site(s) collude with the "
            f"server, so that every sum of at least {limits.threshold} sites holds the noise of {limits.honest} "
            f"honest ones. If all the others colluded, a site's own share would give it {self._in_words(alone)}."
        )
        if not limits.colluders:
            text += " A site knows its own share, so the epsilon doesn't hold against another site."
        return text


class SharedClientBudget(SharedProviderBudget):
    """The server's tracker of epsilon when whole sites are protected, and each site adds a share of the noise."""

    def _describe(self, spent: str, method: str, uncovered: str) -> list[str]:
        gaps = self._assurances.gaps
        adversary = "It holds against a server that follows the protocol, and anyone who sees the traffic or the model."
        exposed = {site for gap in (Gap.POLICY, Gap.PEERS, Gap.POOLED, Gap.VOID) for site in gaps.get(gap, [])}
        if short := sorted(exposed):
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
