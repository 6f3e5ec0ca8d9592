"""Provider-level privacy (PFL-DocVQA, Tito et al. 2024): a site hides whether one provider's records are there."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from umbel.common.config.schema import Config
from umbel.privacy.accounting import Release
from umbel.privacy.base import Batching, Indices, LocalWork, Privacy, R
from umbel.privacy.budget import UNCOVERED_SCORES, Budget, LedgerBudget, RunLog, rounded_up
from umbel.privacy.ledger import Ledger
from umbel.privacy.mechanism import Mechanism
from umbel.privacy.randomness import SecureGenerator
from umbel.privacy.restoration import Restoration
from umbel.privacy.terms import NAMED, Assurances, Gap, Terms

if TYPE_CHECKING:
    from umbel.tasks import Data

_LETS_A_SERVER_CHEAT = {
    Gap.POLICY: "no policy is known to demand {unit}-level privacy with a total budget",
    Gap.POOLED: "the data is dealt from a pool by the run's seed",
    Gap.STACKED: "the simulation trains {unit}s in one batch, so the clip holds only up to rounding",
    Gap.VOID: "the ledger's total is void",
    Gap.PEERS: "the site can't be sure of all its peers' noise, so its ledger claims less than this epsilon assumes",
}
_UNKNOWN_GAP = "a gap is open that only a newer Umbel knows"
_HAVE_OWN_PARAGRAPH = (Gap.TIMING, Gap.LOADING, Gap.RANDOM_PROVIDERS)


class ProviderPrivacy(Privacy):
    """Differential privacy that hides all the records of one provider, such as a patient, even from the server.

    A site samples its providers in secret, trains on each alone, clips each update, sums them and adds the noise.
    """

    unit = "provider"
    satisfies = frozenset({"none", "client", "provider", "example"})
    leaves_site = frozenset({"clip"})
    published_facts = frozenset({"sample"})
    noise_at_site = True
    needs_providers = True

    @property
    def sample_rate(self) -> float:
        return self.config.privacy.sample_rate or 0.0

    @property
    def divisor(self) -> float:
        return self.config.privacy.providers_per_round or 0.0

    def why_unsuitable(self, data: "Data") -> str:
        if not len(data) or (data.providers is not None and not data.lacks_provider):
            return ""
        return (
            f"{data.lacks_provider or 'The data'} names no provider, and privacy.unit = 'provider' needs one for each "
            "record. Give each patient a folder and set task.providers=folders, or set task.provider_column, or for a "
            "trial task.providers=1000."
        )

    def training_groups(self, examples: Indices, providers: Callable[[], Mapping[str, Indices]]) -> list[Indices]:
        return list(providers().values())

    def usual_steps(self, examples: float) -> float:
        return self.divisor * super().usual_steps(examples * self.sample_rate / self.divisor)

    def choose_batching(self, batching: Batching[R]) -> R:
        return batching.of_providers(round(self.divisor))

    def protects_nobody(self, data: "Data") -> bool:
        return data.random_providers

    def at_client(self, work: LocalWork) -> Tensor:
        total = self.new_sum(work.key, work.start, work.privacy_state)
        with work.on_data():
            for delta in self.deltas(work):
                total.add(delta)
        return total.result().to(work.start.dtype)

    def deltas(self, work: LocalWork) -> Iterator[Tensor]:
        """Draw the round's secret sample of providers, and yield each one's update before any clipping."""
        names = work.providers()
        sample = SecureGenerator(work.key, "sample").poisson_sample(len(names), self.sample_rate)
        return work.train_providers([names[index] for index in sample])

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return SiteBudget(config, self.mechanism, run, open_ledger())


class SiteBudget(LedgerBudget):
    """The server's budget where the sites add the noise: an account for each site, charged when the site is asked.

    The run stops when an account is spent. A site that has lost a stored reply pays again for a repeat, which the
    server can't foresee. So the reported epsilon uses the site's own count where that is larger.

    The ledger of a run that was restored from a backup may lack many releases, so there the sites' own counts also
    decide when the run stops. Until every site has told its count, the run's whole plan is reported as spent.
    """

    unit_text = "The unit is one provider, with all its records."

    def __init__(self, config: Config, mechanism: Mechanism, run: RunLog, ledger: Ledger) -> None:
        super().__init__(config, mechanism, run, ledger)
        saved = run.status().get("terms")
        self._assurances = Assurances(saved, lambda terms: run.set_status(terms=terms))
        if self.releases and saved is None:  # nothing is recorded of the terms behind those releases
            self.hear("the sites of its first rounds", Terms())

    def require_calls(self, calls: Mapping[str, bytes]) -> None:
        self._require({site: token.hex() for site, token in calls.items()})

    def charge_calls(self, calls: Mapping[str, bytes]) -> None:
        if calls:
            self._charge({site: token.hex() for site, token in calls.items()})

    def hear(self, site: str, terms: Terms) -> None:
        self._assurances.hear(site, terms, asked=self._count(site))
        if self._restoration and terms.has_count and site not in self._restoration.reported:
            self._restoration = replace(self._restoration, reported=(*self._restoration.reported, site))
            self._run.set_status(**self._restoration.as_status())

    def nearly_spent(self) -> bool:
        return not self._allows(self._reported() + 1) if self._restoration else super().nearly_spent()

    def _require(self, releases: Mapping[str, str]) -> None:
        super()._require(releases)
        if self._restoration:
            self._require_room([self._paid(site) for site in releases if self._assurances.extra_releases(site)])

    def _paid(self, site: str) -> int:
        """Return the run's releases at a site, by the server's count or the site's own, whichever is larger."""
        return self._count(site) + self._assurances.extra_releases(site)

    def _reported(self) -> int:
        counts = [self._paid(site) for site in self._ledger.subjects()]
        if self._restoration:
            counts += map(self._paid, self._restoration.reported)
            if not self._all_have_reported(self._restoration):
                counts.append(self._whole_plan)
        return max(counts, default=0)

    def _all_have_reported(self, restoration: Restoration) -> bool:
        """Return whether all the sites of a restored run have told their own counts since the restore."""
        asked = {site for site in self._ledger.subjects() if self._count(site)}
        return asked <= set(restoration.reported) and len(restoration.reported) >= self._config.clients.taking_part

    def _describe_restoration(self, restoration: Restoration) -> str:
        if self._all_have_reported(restoration):
            return "Its epsilon includes the releases since the backup, as each site's own ledger counts them."
        return f"Some site has not told its own count since. {super()._describe_restoration(restoration)}"

    def _describe(self, spent: str, method: str, uncovered: str) -> list[str]:
        gaps = self._assurances.gaps
        unit = self._config.privacy.unit
        lines = [
            f"{unit.capitalize()}-level differential privacy: {spent} at the worst site ({method}). {self.unit_text}",
            self._adversary(),
            f"Not covered: {UNCOVERED_SCORES}; whether a site's data loads at all; a crash of a site or its GPU; "
            "an overrun of a fixed reply time, which a server can try for, and which voids that site's total; "
            f"{uncovered}; other runs, which each site's ledger adds up.",
        ]
        if sites := gaps.get(Gap.RANDOM_PROVIDERS):
            lines.append(
                f"No guarantee holds for any person or record at {listed(sites)}, where the providers are random "
                "groups of records, as with a number in task.providers. This epsilon is what real providers would get."
            )
        if sites := gaps.get(Gap.TIMING):
            lines.append(
                f"Timing is not covered at {listed(sites)}: how long a site takes to answer can show which {unit}s "
                f"it holds, and which it sampled. {self._known_sample()}"
            )
        if sites := gaps.get(Gap.LOADING):
            lines.append(f"At {listed(sites)} the server sets task keys, and can see under which ones the data loads.")
        return lines + self._paper_comparison()

    def _adversary(self) -> str:
        """Return the privacy statement's paragraph on whether it holds against a cheating server, by sites' reports."""
        unit = self._config.privacy.unit
        others = (
            f"the other sites and anyone who sees the traffic or the model, as long as each {unit} is at one site only"
        )
        reasons = [
            f"at {listed(sites)}, {_LETS_A_SERVER_CHEAT.get(Gap(gap), _UNKNOWN_GAP).format(unit=unit)}"
            for gap, sites in sorted(self._assurances.gaps.items())
            if gap not in _HAVE_OWN_PARAGRAPH
        ]
        total, delta = self._assurances.largest_budget
        if reasons or not total:
            because = "; ".join(reasons) or "no site has said what it enforces"
            return (
                f"It holds against a server that follows the protocol, {others}. "
                f"A server that cheats could learn more: {because}."
            )
        return (
            f"It holds against the server, {others}. Every site says that it enforces this itself. A server that asks "
            f"for more is held to a site's total over all runs, which is at most epsilon {total:g} at delta {delta:g}."
        )

    def _paper_comparison(self) -> list[str]:
        """Return a paragraph with the epsilon by PFL-DocVQA's accounting, which takes credit for sampling sites."""
        config = self._config
        all_sites = config.clients.count - config.clients.held_out
        if not config.round_kind.synchronous or config.clients.cohort == all_sites or self._mechanism.honest:
            return []
        rate = self._mechanism.sample_rate * config.clients.cohort / config.clients.taking_part
        credited = self._cost({Release(self._mechanism.noise_multiplier, rate): config.rounds})
        return [
            "For comparison only, and no guarantee against the server: taking credit for the sampling of sites, as "
            f"PFL-DocVQA does, gives epsilon {rounded_up(credited)} over {config.rounds} rounds."
        ]


def listed(sites: list[str]) -> str:
    """Return the names of the first few sites as a phrase."""
    names = ", ".join(sites[:NAMED])
    return f"{names} and others" if len(sites) > NAMED else names
