"""Training without differential privacy."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from umbel.common.config.schema import Config
from umbel.privacy.base import LocalWork, Privacy, RunFact, SiteFact
from umbel.privacy.budget import Budget, RunLog
from umbel.privacy.ledger import Ledger


class NoPrivacy(Privacy):
    """A site's policy alone decides what leaves it."""

    unit: ClassVar[str] = "none"
    leaves_site: ClassVar[frozenset[SiteFact]] = frozenset(
        {"presence", "examples", "loss", "cosine", "errors", "buffers", "parts"}
    )
    published: ClassVar[frozenset[RunFact]] = frozenset({"sample", "steps"})
    hides_part_of_site: ClassVar[bool] = False
    adds_noise: ClassVar[bool] = False

    def at_client(self, work: LocalWork) -> Tensor:
        return work.train_site()

    def open_budget(self, config: Config, run: RunLog, open_ledger: Callable[[], Ledger]) -> Budget:
        return Budget()
