"""Where a site runs. All that differs between a real site and a simulated one is here."""

import logging
from collections.abc import Callable
from functools import cache

from torch import Tensor

from umbel.client.crashes import SiteCrash
from umbel.client.settings import RuntimeSettings
from umbel.client.training.background import Background, Progress, WhenContacted
from umbel.client.training.loop import Trainer
from umbel.privacy.ledger import Ledger
from umbel.tasks.context import Loaded

logger = logging.getLogger(__name__)

Probe = Callable[[Tensor, Tensor, float], None]  # sees each target, what it decodes to, and its weight


class Environment:
    """A real site's: it trusts nobody, outlives any failure, and has an operator who reads its log."""

    repeats_exactly = False  # whether work that is done again gives the same bits, so that no reply need be stored
    shares_arithmetic = False  # whether several sites or providers may train as one batch
    has_operator = True

    def __init__(self, settings: RuntimeSettings, open_ledger: Callable[[str], Ledger] | None = None) -> None:
        self.ledger = open_ledger or cache(lambda site: Ledger(settings.ledger_path(site)))
        self.resident = False  # whether this process lives on between messages
        self.loaded: Loaded | None = None  # the data, if the process has read it already
        self.probe: Probe | None = None

    def between_contacts(self, trainer: Trainer, steps: int) -> Progress:
        """Return what trains the site's own model from one of QuAFL's contacts to the next."""
        return Background(trainer, steps=steps)

    def escalate(self, site: str, error: Exception) -> None:
        """Raise if an error that no protocol foresees should stop the whole run. Here the site only fails."""


class Simulation(Environment):
    """A simulated site's: the data and the code are the user's own, and so is any exception."""

    repeats_exactly = True
    shares_arithmetic = True
    has_operator = False

    def __init__(self, settings: RuntimeSettings, probe: Probe, loaded: Loaded) -> None:
        super().__init__(settings)
        self.resident = True
        self.loaded = loaded
        self.probe = probe

    def between_contacts(self, trainer: Trainer, steps: int) -> Progress:
        return WhenContacted(trainer)

    def escalate(self, site: str, error: Exception) -> None:
        if isinstance(error, SiteCrash):
            raise error
        raise SiteCrash.of(site, error) from error
