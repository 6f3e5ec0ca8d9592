"""Where a site runs. All that differs between a real site and a simulated one is here."""

import logging
from collections.abc import Callable
from functools import cache

from torch import Tensor

from umbel.client.crashes import SiteCrash
from umbel.client.settings import RuntimeSettings
from umbel.privacy.ledger import Ledger
from umbel.tasks.context import Loaded, ModelContext
from umbel.training.backends import Backend, VectorisedBackend
from umbel.training.background import Background, Progress, WhenContacted
from umbel.training.loop import Trainer
from umbel.training.vectorised import Findings

logger = logging.getLogger(__name__)

Probe = Callable[[Tensor, Tensor, float], None]  # sees each target, what it decodes to, and its weight


class Environment:
    """A real site's: it trusts nobody, outlives any failure, and has an operator who reads its log."""

    repeats_exactly = False  # whether work that is done again gives the same bits, so that no reply need be stored
    has_operator = True

    def __init__(self, settings: RuntimeSettings, open_ledger: Callable[[str], Ledger] | None = None) -> None:
        self.ledger = open_ledger or cache(lambda site: Ledger(settings.ledger_path(site)))
        self.resident = False  # whether this process lives on between messages
        self.loaded: Loaded | None = None  # the data, if the process has read it already
        self.probe: Probe | None = None

    def backend(self, trainer: Trainer, context: ModelContext) -> Backend:
        """Return what computes the steps. No two of a real site's providers or examples ever share any arithmetic."""
        return Backend(trainer, context)

    def between_contacts(self, trainer: Trainer, steps: int) -> Progress:
        """Return what trains the site's own model from one of QuAFL's contacts to the next."""
        return Background(trainer, steps=steps)

    def escalate(self, site: str, error: Exception) -> None:
        """Raise if an error that no protocol foresees should stop the whole run. Here the site only fails."""


class Simulation(Environment):
    """A simulated site's: the data and the code are the user's own, and so is any exception."""

    repeats_exactly = True
    has_operator = False

    def __init__(
        self, settings: RuntimeSettings, probe: Probe, loaded: Loaded, stacking: Findings | None = None
    ) -> None:
        """`stacking` is what the vectorised backend needs, if the run is to use it."""
        super().__init__(settings)
        self.resident = True
        self.loaded = loaded
        self.probe = probe
        self._stacking = stacking

    def backend(self, trainer: Trainer, context: ModelContext) -> Backend:
        return VectorisedBackend(trainer, context, self._stacking) if self._stacking else Backend(trainer, context)

    def between_contacts(self, trainer: Trainer, steps: int) -> Progress:
        return WhenContacted(trainer)

    def escalate(self, site: str, error: Exception) -> None:
        if isinstance(error, SiteCrash):
            raise error
        raise SiteCrash.of(site, error) from error
