"""The data of the sites that one process runs, and its split into training, validation and test examples."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from umbel.attacks import Labels, faulty_sites
from umbel.client.policy.refusal import Refusal
from umbel.common.config.schema import Plan
from umbel.common.failures import DataError
from umbel.common.model.layout import Weights
from umbel.common.seeding import Part
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.tasks.splits.labels import as_array
from umbel.tasks.splits.partition import Indices, group, hold_out, partition, seed_of, strata_of
from umbel.tasks.splits.roles import held_out_names
from umbel.training.job import Job


@dataclass(frozen=True)
class Share:
    """The indices of one site's examples, split into those for training, for validation and for testing."""

    train: Indices
    validation: Indices
    test: Indices


class ClientData:
    """Loads the task's training data, and works out each site's share of it.

    Args:
        context: The run's task and model.
        plan: The run's settings.
        pooled: Whether the data is all the sites' together and must be partitioned, as in a simulation.
        secret: Goes into the holdout's seed, so that the server can't tell which providers are held out.
        saved: The file of a saved partition. The site names it, and never the server.
        data: One site's own examples, in place of the task's training split.
    """

    def __init__(
        self,
        context: ModelContext,
        plan: Plan,
        *,
        pooled: bool,
        secret: str = "",
        saved: Path | None = None,
        data: Data | None = None,
    ) -> None:
        self._context = context
        self._plan = plan
        self._secret = [secret] if secret else []
        self._grouped: dict[str, dict[str, Indices]] = {}
        self.data = (context.load("train") or Data([])) if data is None else data
        self._providers = None if self.data.providers is None else as_array(self.data.providers)
        if reason := context.privacy.why_unsuitable(self.data):
            raise DataError(reason, code="no-providers")  # not a refusal, whose words would tell the server of the data
        self._shares: dict[str, Share] = {}
        self._strata = strata_of(self.data, plan.clients) if plan.clients.holdout else None
        self._partition = None
        if pooled:
            clients = plan.clients.model_copy(update={"path": saved})
            shares = partition(self.data, clients, seed=plan.seed, validation=plan.validation).sites
            held_out = held_out_names(list(shares), clients, plan.seed)
            self._partition = {site: share for site, share in shares.items() if site not in held_out}
        self._places = {site: place for place, site in enumerate(self._partition or ())} if plan.lora.ranks else {}
        taking_part = [site for site in self._partition or () if site in (plan.clients.sites or (site,))]
        self.faulty = faulty_sites(taking_part, plan.faults.share, plan.seed) if plan.faults.share else set()
        self.labels = Labels(self.data.labels)

    def job(self, site: str, number: int, start: Weights) -> Job:
        """Return the inputs for training on all a site's training examples in round `number`, from `start`."""
        return Job(start=start, data=self.data, indices=self.share(site).train, round=number, owner=(site,))

    def place(self, site: str) -> int:
        """Return the position of a site among those that pooled data is dealt to."""
        return self._places.get(site, 0)

    def told_count(self, site: str) -> int:
        """Return the size of a site's training data as the server is told it: its weight, if the mean uses that."""
        train = self.share(site).train
        return self.data.weight_of(train) if self._plan.weighting == "examples" else len(train)

    def share(self, site: str) -> Share:
        """Return the indices of a site's examples for training, validation and testing."""
        if site not in self._shares:
            if self._partition is not None and site not in self._partition:
                raise Refusal(f"the pooled data has no share for a site named {site!r}")
            indices = np.arange(len(self.data)) if self._partition is None else self._partition[site]
            self._shares[site] = Share(*self._split(site, indices))
        return self._shares[site]

    def _split(self, site: str, indices: Indices) -> list[Indices]:
        """Return a site's examples for training, for validation and for testing."""
        clients = self._plan.clients
        if clients.holdout and (folds := self._context.task._folds):
            names = self.data.ids if self._providers is None else self._providers
            return [indices[part] for part in folds.hold_out(indices if names is None else names, clients.holdout)]
        key: tuple[Part, ...] = (*self._secret, seed_of(clients, self._plan.seed), site, "holdout")
        units, independent = self._context.privacy.holdout_draw(
            self._providers, len(self.data) if clients.holdout else 0
        )
        return hold_out(indices, units, clients.holdout, *key, private=independent, strata=self._strata)

    def training_groups(self, site: str) -> list[Indices]:
        """Return a site's training indices as one group or, under provider-level privacy, one per data provider."""
        return self._context.privacy.training_groups(self.share(site).train, lambda: self.providers(site))

    def providers(self, site: str) -> dict[str, Indices]:
        """Return a site's training indices by data provider, such as a patient. Empty if the data names none."""
        if self._providers is None:
            return {}
        if site not in self._grouped:
            train = self.share(site).train
            names, codes = np.unique(self._providers[train], return_inverse=True)
            pairs = zip(names, group(codes, len(names)), strict=True)
            self._grouped[site] = {str(name): train[rows] for name, rows in pairs}
        return self._grouped[site]

    def test(self, site: str) -> tuple[Data, Indices]:
        """Return a site's test data and indices: those held out of its training data, or else the task's test split."""
        clients = self._plan.clients
        if self._plan.external and not self._context.load("test"):
            return self.data, self.share(site).train
        if clients.holdout or (self._partition is not None and clients.partition != "natural"):
            return self.data, self.share(site).test
        own, everything = self.own_test()
        if self._partition is None or clients.count == 1:
            return own, everything
        return own, everything[:0] if own.sites is None else np.flatnonzero(as_array(own.sites).astype(str) == site)

    def own_test(self) -> tuple[Data, Indices]:
        """Return the task's own test split, with the indices of all its examples."""
        own = self._context.load("test") or Data([])
        return own, np.arange(len(own))
