"""The differences between a real site and a simulated one, so that the rest of the site's code serves both."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from torch import Tensor

from umbel.client.crashes import SiteCrash
from umbel.client.settings import RuntimeSettings
from umbel.common.model.memory import keep_freed_memory
from umbel.common.round import Answer
from umbel.privacy.ledger import Ledger
from umbel.tasks.context import Loaded, ModelContext
from umbel.training.backends import Backend, VectorisedBackend
from umbel.training.background import Background, Progress, WhenContacted
from umbel.training.loop import Trainer
from umbel.training.vectorised import Findings

if TYPE_CHECKING:
    from umbel.client.request import SiteRequest

Probe = Callable[
    [Tensor, Tensor, Sequence[float]], None
]  # gets updates before and after compression, and their weights


class Environment:
    """How a real site behaves: it keeps an audit log and a ledger, trains without batching, and survives any error.

    Args:
        settings: The site's own settings.
        open_ledger: Gives a site's privacy ledger by the site's name. By default that is a plain file.
        audit: Records a request, its answer and the bytes of the reply before they leave.
        keep_values: Stores a request's `values`, given the bytes of its reply.

    Attributes:
        repeats_exactly: Whether work that is done again gives the same bits, so that no reply need be stored.
        has_operator: Whether a person runs the site, reads its log and uses the models that it stores.
        resident: Whether this process lives on between messages.
        loaded: The data, if the process has read it already.
        probe: Is shown each update before and after compression.
        shows_updates: Whether observers need a copy of each update that goes into a partial sum.
    """

    repeats_exactly = False
    has_operator = True
    shows_updates = False

    def __init__(
        self,
        settings: RuntimeSettings,
        open_ledger: Callable[[str], Ledger] | None = None,
        audit: "Callable[[SiteRequest, Answer, bytes], None]" = lambda *_: None,
        keep_values: "Callable[[SiteRequest, bytes], None]" = lambda *_: None,
    ) -> None:
        self.ledger = open_ledger or cache(lambda site: Ledger(settings.ledger_path(site)))
        self.audit = audit
        self.keep_values = keep_values
        self.resident = False
        self.loaded: Loaded | None = None
        self.probe: Probe | None = None

    def backend(self, trainer: Trainer, context: ModelContext) -> Backend:
        """Return the training backend. At a real site it never batches providers or examples together."""
        return Backend(trainer, context)

    def between_contacts(self, trainer: Trainer, steps: int) -> Progress:
        """Return the object that trains the site's own model between two QuAFL exchanges with the server."""
        return Background(trainer, steps=steps)

    def escalate(self, site: str, error: Exception) -> None:
        """Raise if an unforeseen error should stop the whole run. A real site only fails this one instruction."""


class Simulation(Environment):
    """How simulated sites behave: several can train in one vectorised batch, and an unforeseen error stops the run.

    `findings` describes the model to the vectorised backend. Without it the sites train one at a time.
    """

    repeats_exactly = True
    has_operator = False

    def __init__(
        self,
        settings: RuntimeSettings,
        probe: Probe,
        loaded: Loaded,
        findings: Findings | None = None,
        *,
        shows_updates: bool = False,
    ) -> None:
        super().__init__(settings)
        self.resident = True
        self.loaded = loaded
        self.probe = probe
        self._findings = findings
        self.shows_updates = shows_updates

    def backend(self, trainer: Trainer, context: ModelContext) -> Backend:
        keep_freed_memory(not context.is_large)
        return VectorisedBackend(trainer, context, self._findings) if self._findings else Backend(trainer, context)

    def between_contacts(self, trainer: Trainer, steps: int) -> Progress:
        return WhenContacted(trainer)

    def escalate(self, site: str, error: Exception) -> None:
        if isinstance(error, SiteCrash):
            raise error
        raise SiteCrash.of(site, error) from error
