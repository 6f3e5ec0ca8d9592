"""Training without differential privacy."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from umbel.common.config.schema import Config
from umbel.privacy.accounting import Release
from umbel.privacy.base import LocalWork, Privacy
from umbel.privacy.budget import Budget, RunLog
from umbel.privacy.ledger import Ledger


class NoPrivacy(Privacy):
    """A run without differential privacy, in which a site's policy alone decides what leaves it."""

    unit = "none"
    leaves_site = frozenset({"presence", "examples", "loss", "cosine", "errors", "buffers", "parts", "statistics"})
    published_facts = frozenset({"sample", "steps", "exceptions", "mix"})
    hides_part_of_site = False
    adds_noise = False

    def releases(self, noise_multiplier: float, rounds: int) -> dict[Release, int]:
        return {}

    def defaults(self) -> dict[str, Any]:
        return {}

    def table(self) -> dict[str, Any]:
        return {"unit": self.unit}

    def note_from_data(self, keys: Collection[str]) -> list[str]:
        return []

    def calibrated(self, config: Config) -> Config:
        return config

    def at_client(self, work: LocalWork) -> Tensor:
        return work.train_site()

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return Budget()
