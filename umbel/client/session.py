"""A site's answer to each instruction of a run: what it is built on, and what is saved."""

import json
import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from importlib.metadata import version

from umbel.client.adaptation import Adaptation
from umbel.client.data import ClientData
from umbel.client.environment import Environment
from umbel.client.policy import least_sizes
from umbel.client.policy.admission import Disclosure
from umbel.client.policy.refusal import Refusal, require_known
from umbel.client.policy.timing import Stopwatch
from umbel.client.receiver import NeedsModel, Received
from umbel.client.records.adapted import Adapted, write_model_folder
from umbel.client.records.run_record import RunRecord
from umbel.client.records.store import SiteState, SiteStore, StorageError
from umbel.client.scoring import Scorer
from umbel.client.secure import SecureUpdate
from umbel.client.settings import RuntimeSettings
from umbel.client.update import ClientUpdate
from umbel.client.work import SiteWork
from umbel.common.config.schema import AdaptConfig, Plan
from umbel.common.config.settings import parse
from umbel.common.errors import WireError
from umbel.common.failures import DataError, Failure
from umbel.common.model.devices import pick_device
from umbel.common.model.layout import Weights, digest
from umbel.common.storage.files import safe_name
from umbel.common.wire.binary import Reader
from umbel.common.wire.details import Greeting, Introduction
from umbel.common.wire.frames import NO_TOKEN, Action, Instruction, Reply, Status
from umbel.metrics.site_scores import patients_of
from umbel.privacy.ledger import Void
from umbel.privacy.secure_sum.keys import Violation
from umbel.tasks.context import ModelContext
from umbel.tasks.models import dump_model

logger = logging.getLogger(__name__)


class ClientSession:
    """One run's resident model and data, and the work on them for any site of this process."""

    def __init__(self, plan: Plan, settings: RuntimeSettings, environment: Environment, loading: Stopwatch) -> None:
        """Build the model and read the data. `loading` runs during the second."""
        self.plan = plan
        self._settings = settings
        self._policy = settings.policy
        self._environment = environment
        self._record = RunRecord.open(settings, plan)
        device = pick_device(settings.device or plan.train.device, gpus=plan.train.gpus)
        self.context = ModelContext(plan, device, task_keys=settings.task, loaded=environment.loaded)
        self._disclosure = Disclosure(self._policy, self.context.privacy)
        self._scorer = Scorer(self.context, self._disclosure, batch_size=plan.evaluation_batch_size)
        self._before_data()
        with loading.running():
            self.client_data = ClientData(
                self.context, plan, pooled=settings.pooled, secret=self._record.secret, saved=settings.partition_path
            )
        kind = SecureUpdate if plan.secure_aggregation.enabled else ClientUpdate
        self.updater = kind(plan, settings, self._disclosure, self.context, self.client_data, environment)
        self.trainer = self.updater.trainer
        self._receiver = self.updater.receiver
        # Work that repeats exactly needs no stored reply, unless the state that it came from may be gone by then.
        moves_on = plan.round_kind.overlapping and self.context.sites_keep_state
        self._stores_replies = moves_on or not environment.repeats_exactly
        self._after_data()
        self.context.rest()

    def together(self, calls: Iterable[tuple[str, Instruction, bytes]]) -> AbstractContextManager[None]:
        """Train sites as one batch, ahead of their answers within the block. Each call has a site and its message."""
        works = []
        for site, instruction, body in calls:
            with suppress(NeedsModel, Refusal, StorageError, Violation, WireError):  # the site meets it again by itself
                works.append(self._begin(site, instruction, body))
        return self.updater.together(works)

    def prepare(self, site: str) -> None:
        """Do the work on a site's data that must not be left to a later answer."""
        self._require_enough_patients(site)

    def join(self, site: str) -> bytes:
        context = self.context
        greeting = Greeting(
            name=site,
            fingerprint=context.fingerprint.hex(),
            initial=context.initial_digest.hex(),
            code=context.code_digest.hex(),
            has_data=self._has_data(site),
            introduction=self._introduction(site),
        )
        return Reply(payload=greeting.encode()).encode()

    def train(self, site: str, instruction: Instruction, body: bytes, *, steps: int = 0) -> bytes:
        stored = self._store(site).load(instruction.token) if self._stores_replies else None
        return self._answer(site, instruction, body, stored or SiteState())

    def evaluate(self, site: str, instruction: Instruction, body: bytes) -> bytes:
        if not self._policy.allows("evaluation"):
            return Reply.failed(Failure.SCORES_WITHHELD).encode()
        base = self._base(site, instruction)
        weights = self._receiver.receive(body, instruction.model, base.reference, version=instruction.round)
        self._keep_own_model(site, weights, base)
        if self._policy.strict:
            # The server picks the holdout, and could single a provider out with it. A personal model has no noise.
            self.trainer.load(weights)
            data, test = self.client_data.own_test()
            validation = test[:0]
        else:
            self.trainer.load(*base.own_model(weights))
            data, test = self.client_data.test(site)
            validation = self.client_data.share(site).validation
        splits = {"val": (self.client_data.data, validation), "test": (data, test)}
        return self._scorer.reply(splits, with_intervals=instruction.action is Action.ASSESS).encode()

    def adapt(self, site: str, instruction: Instruction, body: bytes) -> bytes:
        if self._policy.strict:  # even the time that it takes depends on the data
            Adapted(self._settings.state_path, self.plan.run, site).put_off(instruction, body)
            logger.warning("%s was asked to adapt. To do so, stop the site and run `umbel site --adapt`.", site)
            return Reply().encode()
        share = self.client_data.share(site)
        held_out = (share.validation, share.test)
        if self._policy.allows("adaptation") and all(
            self._scorer.is_enough(self.client_data.data, each) for each in held_out
        ):
            return self._adapt(site, instruction, body).encode()
        # The server picks the holdout, so even a failure or an empty split could tell it of one provider.
        try:
            self.adapt_privately(site, instruction, body)
        except Exception:
            logger.exception("%s failed to adapt.", site)
        return Reply().encode()

    def adapt_privately(self, site: str, instruction: Instruction, body: bytes) -> bool:
        """Adapt for the site's own use, and return whether it had the data for that."""
        adapted = self._adapt(site, instruction, body).status is Status.OK
        if not adapted:
            logger.warning("%s is too small to split, and can't adapt.", site)
        return adapted

    def voided_by(self, action: Action, reply: Reply) -> str:
        """Return the reason, if there is one, for which sending `reply` voids the ledger's total."""
        if reply.status is not Status.OK:
            return ""
        if action is Action.TRAIN:
            return self._voided_by_update()
        from_training_data = self.plan.clients.holdout or self.context.algorithm.personalises
        return Void.SCORES if reply.metrics and from_training_data and not self._policy.strict else ""

    def close(self) -> None:
        """Stop any work that is going on."""

    def _before_data(self) -> None:
        """Check what can be checked with the model alone."""

    def _after_data(self) -> None:
        """Check and set up what needs the data."""

    def _require_enough_patients(self, site: str) -> None:
        """Stop a real site whose updates and counts would rest on a handful of patients, unless that is a secret."""
        if self._settings.pooled or "presence" not in self.context.privacy.leaves_site:
            return
        patients = least_sizes.count(patients_of(self.client_data.data, self.client_data.share(site).train))
        if not patients:
            raise DataError("It has no training data. Check task.path.", Failure.NO_TRAINING_DATA)
        if patients < (least := self._policy.min_cell_size):
            problem = f"It has {patients} patient(s) to train on, and policy.min_cell_size is {least}."
            raise DataError(problem, Failure.TOO_FEW_PATIENTS)

    def _voided_by_update(self) -> str:
        return Void.BARE

    def _has_data(self, site: str) -> bool:
        """Return what the site may say of that. Where even this is a secret, an empty site trains like any other."""
        return bool(len(self.client_data.share(site).train)) or "presence" not in self.context.privacy.leaves_site

    def _introduction(self, site: str) -> Introduction:
        return Introduction(
            **self.updater.details(site),
            version=version("umbel") if self._environment.has_operator else "",
            colludes=self.plan.faults.colluding and site in self.client_data.faulty,
            keeps_own_model=not self._policy.share_own_model,
        )

    def _answer(self, site: str, instruction: Instruction, body: bytes, stored: SiteState) -> bytes:
        if stored.reply:
            return self._disclosure.trimmed(Reply.decode(stored.reply)).encode()
        if not self._has_data(site):
            return Reply(Status.NO_DATA).encode()
        work = self.updater.trained_ahead(site) or self._begin(site, instruction, body)
        received = work.sent
        reply, state = self._update(work, received, instruction, stored)
        del work
        raw = reply.encode()
        del reply  # a large model's update would otherwise be held twice while it is saved
        if self.context.sends_patches:
            state.reference = received.weights.vector
        if self._stores_replies:
            state.reply = raw
        if self._stores_replies or self.context.sites_keep_state:
            self._store(site).save(instruction, state)
        self._keep_own_model(site, received.weights, state)
        return raw

    def _begin(self, site: str, instruction: Instruction, body: bytes) -> SiteWork:
        base = self._base(site, instruction)
        return self.updater.begin(site, self.updater.receive(instruction, body, base.reference), base)

    def _update(
        self, work: SiteWork, received: Received, instruction: Instruction, stored: SiteState
    ) -> tuple[Reply, SiteState]:
        return self.updater.encode(work, self.updater.train(work), received)

    def _keep_own_model(self, site: str, weights: Weights, state: SiteState) -> None:
        """Write a real site's personalised model where its operator can use it."""
        if self.context.algorithm.personalises and self._environment.has_operator:
            own, site_only = state.own_model(weights)
            self.trainer.load(own, site_only)
            folder = self._settings.state_path / "personal" / self.plan.run / safe_name(site)
            write_model_folder(folder, dump_model(self.context, own), self.plan, self._settings)

    def _adapt(self, site: str, instruction: Instruction, body: bytes) -> Reply:
        share = self.client_data.share(site)
        if not (len(share.train) and len(share.validation) and len(share.test)):
            return Reply(Status.NO_DATA)
        kept = Adapted(self._settings.state_path, self.plan.run, site)
        key = digest([body])
        if (result := kept.result(key)) is None:
            reader = Reader(body)
            table = json.loads(bytes(reader.sized()))
            require_known(AdaptConfig, table, section="adapt")
            config = parse(AdaptConfig, table, section="adapt")
            weights = self._receiver.receive(
                reader.take(len(reader)), instruction.model, None, version=instruction.round
            )
            study = Adaptation(
                self.trainer, self.context, self.client_data, site, config, batch_size=self.plan.evaluation_batch_size
            )
            chosen, best, scores = study.choose(weights, self._base(site, instruction).site_only)
            self.trainer.load(best.weights, best.site_only)
            result = {"chosen": chosen, "scores": scores}
            kept.save(key, result, dump_model(self.context, best.weights), self.plan, self._settings)
        if self._environment.has_operator:
            logger.info("%s chose %s. Its model and scores are in %s.", site, result["chosen"], kept.folder)
        examples = len(share.test) if self._policy.allows("examples") and not self._disclosure.masked else 0
        return Reply(examples=examples, metrics=result["scores"], payload=result["chosen"].encode())

    def _base(self, site: str, instruction: Instruction) -> SiteState:
        """Return the state after the last update that the server says it used."""
        if instruction.accepted == NO_TOKEN or not self.context.sites_keep_state:
            return SiteState()
        state = self._store(site).load(instruction.accepted)
        if state is None:
            logger.warning("%s has lost its state for this run, and starts from an empty one.", site)
            return SiteState(lost=True)
        return state

    def _store(self, site: str) -> SiteStore:
        spare = self.plan.round_kind.overlapping
        return SiteStore(self._settings.state_path, self.plan.run, site, self.context.device, spare=spare)
