"""One run's model, data and stored states at a site, which all the run's queries work with."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from umbel.client.data import ClientData
from umbel.client.environment import Environment
from umbel.client.failures import FailureLog
from umbel.client.policy import least_sizes
from umbel.client.receiver import Receiver
from umbel.client.records.adapted import own_model_folder, write_model_folder
from umbel.client.records.store import Ahead, SiteState, SiteStore
from umbel.client.request import AdmittedRun, SiteRequest
from umbel.common.config.schema import Plan
from umbel.common.failures import DataError, Failure
from umbel.common.model.layout import Weights
from umbel.common.partial_sum import SiteReply
from umbel.common.round import Answer
from umbel.common.wire.frames import NO_TOKEN
from umbel.metrics import patients_of
from umbel.tasks.components import Components
from umbel.tasks.models import dump_model
from umbel.training.loop import Trainer

logger = logging.getLogger(__name__)

T = TypeVar("T")


class SiteSession:
    """The model, data and trainer of one run, shared by all the sites in a process. `assembly` builds it.

    Attributes:
        run: The plan and the site's settings for it.
        components: The model, with the run's algorithm and codecs.
        client_data: The data, and each site's share of it.
        environment: Whether the sites are real or simulated.
        learner: Answers the run's instructions to train.
        last_evaluation: The latest evaluation, which the queries for its sums need again.
    """

    learner: "SiteLearner"

    def __init__(
        self, run: AdmittedRun, components: Components, client_data: ClientData, environment: Environment
    ) -> None:
        self.run = run
        self.plan = run.plan
        self.policy = run.settings.policy
        self.components = components
        self.context = context = components.context
        self.client_data = client_data
        self.environment = environment
        self.receiver = Receiver(components)
        self.trainer = Trainer(context)
        self.personal_trainer = Trainer(context, personal=True) if context.algorithm.keeps_personal_model else None
        self.backend = environment.backend(self.trainer, context)
        self.hidden_failures = FailureLog(discreet=True)
        self.last_evaluation: tuple[object, Any] = None, None

    def prepare(self, site: str) -> None:
        """Check a site's patient count and group its examples at load time, so no reply's timing reveals that work."""
        self._require_enough_patients(site)
        self.client_data.training_groups(site)

    def has_data(self, site: str) -> bool:
        """Return whether the site has training data. It is always True if the run's privacy must hide an empty site."""
        return bool(len(self.client_data.share(site).train)) or not self.run.disclosure.allows("presence")

    def lora_rank(self, site: str) -> int | None:
        """Return the site's own rank in a run with `lora.ranks`, which are dealt in turn to sites of pooled data.

        Those share one model of the full rank, in which a site's missing components are zeros and get no gradient.
        """
        lora = self.context.config.lora
        if not lora.ranks:
            return None
        return lora.ranks[self.client_data.place(site) % len(lora.ranks)] if self.run.settings.pooled else lora.rank

    @property
    def model_plan(self) -> Plan:
        """The run's settings with the adapters that this process has built, from which its own models load again."""
        return self.plan.model_copy(update={"lora": self.context.config.lora})

    def store(self, site: str) -> SiteStore:
        """Return the on-disk store of the site's states in this run."""
        return SiteStore(
            self.run.settings.state_path,
            self.plan.run,
            site,
            self.context.device,
            spare=self.plan.round_kind.overlapping,
            notes_replaced=self.environment.has_operator and self.components.sites_keep_state,
        )

    def write_own_model(self, site: str, weights: Weights, site_only: Sequence[Tensor]) -> None:
        """Write a site's personalised model to the folder where its operator can use it."""
        self.trainer.load(weights, site_only)
        folder = own_model_folder(self.run.settings.state_path, self.plan.run, site)
        write_model_folder(folder, dump_model(self.context, weights), self.model_plan, self.run.settings)

    def _require_enough_patients(self, site: str) -> None:
        """Raise if a real site has fewer training patients than `policy.min_cell_size`.

        A site that adds its own noise is not checked, since the error would reveal how few patients it has.
        """
        if self.run.settings.pooled or not self.run.disclosure.allows("presence"):
            return
        patients = least_sizes.count(patients_of(self.client_data.data, self.client_data.share(site).train))
        if not patients:
            raise DataError("It has no training data. Check task.path.", Failure.NO_TRAINING_DATA)
        # An exact fit goes on without such a site, which tells of its objection as it joins.
        if patients < (least := self.policy.min_cell_size) and not self.components.solver:
            problem = f"It has {patients} patient(s) to train on, and policy.min_cell_size is {least}."
            raise DataError(problem, Failure.TOO_FEW_PATIENTS)


class SiteLearner(ABC):
    """Base class for a site's local work in a round: ordinary training, asynchronous QuAFL, or a user's query."""

    def __init__(self, session: SiteSession) -> None:
        self.session = session

    @abstractmethod
    def answer(self, request: SiteRequest) -> Answer: ...

    def objection(self, site: str) -> Failure | None:
        """Return why a site that has joined the run will answer none of its rounds, if it has a reason."""
        return None

    def last_state(self, request: SiteRequest) -> SiteState:
        """Return the state that the site stored with the last of its answers that the server has used."""
        accepted = request.instruction.accepted
        if accepted == NO_TOKEN or not self.session.components.sites_keep_state:
            return SiteState()
        store = self.session.store(request.site)
        state = store.load(accepted)
        if state is None:
            if store.has_replaced(accepted):
                raise Ahead
            message = "%s has lost its state for this run, and starts from an empty one."
            logger.warning(message, request.site, extra={"code": "state-lost"})
            return SiteState(lost=True)
        return state

    def terms(self, site: str) -> bytes:
        """Return the encoded budget and caveats of the site's privacy guarantee. Empty if the site adds no noise."""
        return b""

    def with_model(self, work: Callable[[], T]) -> T:
        """Call `work` and return its result, at a moment when no background training is using the site's model."""
        return work()

    def answer_together(
        self, requests: Sequence[SiteRequest], release: Callable[[SiteRequest], bytes]
    ) -> Iterator[SiteReply]:
        """Yield the replies of several simulated sites that start from the same weights, in the requests' order.

        `release` has a site answer, and takes the answer through its gate. The sites' work may be done before that.
        """
        return map(SiteReply, map(release, requests))

    def close(self) -> None:  # noqa: B027 (most learners leave nothing running)
        """Stop any training that is going on in the background."""
