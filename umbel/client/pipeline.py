"""A site's answer to each instruction of a run: what it is built on, what it costs and what is saved."""

import json
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from umbel.client.adaptation import Adaptation
from umbel.client.adapted import Adapted
from umbel.client.holdings import Holdings
from umbel.client.policy import check_budget, trimmed
from umbel.client.receiver import Receiver
from umbel.client.settings import HostSettings
from umbel.client.store import SiteState, SiteStore
from umbel.client.updater import Probe, Updater
from umbel.common.binary import Reader
from umbel.common.config import AdaptConfig, Plan
from umbel.common.devices import pick_device
from umbel.common.layout import digest
from umbel.common.privacy.ledger import Charge, Ledger
from umbel.common.privacy.mechanism import Mechanism
from umbel.common.privacy.randomness import privacy_key
from umbel.common.settings import parse
from umbel.common.wire import NO_TOKEN, Greeting, Instruction, Reply, Status
from umbel.tasks.blueprint import Blueprint, Loaded
from umbel.tasks.models import dump_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Simulated:
    """What a simulation adds to a site."""

    probe: Probe
    loaded: Loaded


class Pipeline:
    """One run's resident model and data, and the work on them for any site of this process."""

    def __init__(self, plan: Plan, settings: HostSettings, *, simulated: Simulated | None = None) -> None:
        self.plan, self._settings, self._policy, self._simulated = plan, settings, settings.policy, simulated
        device = pick_device(settings.device or plan.train.device, gpus=plan.train.gpus)
        self.blueprint = Blueprint(
            plan, device, task_keys=settings.task, loaded=simulated.loaded if simulated else None
        )
        self.holdings = Holdings(self.blueprint, plan, pooled=settings.pooled)
        probe = simulated.probe if simulated else None
        self.updater = Updater(plan, self._policy, self.blueprint, self.holdings, probe=probe)
        self.trainer = self.updater.trainer
        self._receiver = Receiver(self.blueprint)
        self._by_provider = plan.privacy.unit == "provider"
        self._ledgers: dict[str, Ledger] = {}
        # A simulation repeats its work exactly, so it stores a reply only if that holds fresh noise, or if the state
        # that it came from may be gone by then.
        self._outlives_rounds = plan.strategy == "fedbuff"
        moves_on = self._outlives_rounds and self.blueprint.sites_keep_state
        self._stores_replies = self._by_provider or simulated is None or moves_on

    @contextmanager
    def stacked(self, sites: Sequence[str], instruction: Instruction, body: bytes) -> Iterator[None]:
        """Train sites as one batch, ahead of their answers. The first one's instruction and body give the weights."""
        with ExitStack() as stack:
            with suppress(Exception):  # each site then meets that error by itself
                start = self._receiver.receive(body, instruction.model, self._base(sites[0], instruction).reference)
                stack.enter_context(self.updater.stacked(sites, instruction.round, start))
            yield

    def join(self, site: str) -> bytes:
        # Under provider privacy an empty site sends noise like any other: that it is empty is a fact of the data.
        has_data = bool(len(self.holdings.share(site).train)) or self._by_provider
        if self._by_provider:
            self._ledger(site)
        blueprint = self.blueprint
        greeting = Greeting(site, blueprint.fingerprint, blueprint.initial_digest, blueprint.code_digest, has_data)
        return Reply(payload=greeting.encode()).encode()

    def train(self, site: str, instruction: Instruction, body: bytes, *, steps: int = 0) -> bytes:
        if not self._by_provider:
            stored = self._store(site).load(instruction.token) if self._stores_replies else None
            return self._answer(site, instruction, body, stored)
        with self._ledger(site).locked():
            return self._answer(site, instruction, body, self._charge(site, instruction))

    def evaluate(self, site: str, instruction: Instruction, body: bytes) -> bytes:
        if not self._policy.allows("evaluation"):
            return Reply.problem(Status.FAILED, "policy.figures: its scores stay at the site").encode()
        base = self._base(site, instruction)
        self.trainer.load(self._receiver.receive(body, instruction.model, base.reference), base.site_only)
        size, validation = self.plan.evaluation_batch_size, self.holdings.share(site).validation
        data, test = self.holdings.test(site)
        if self._policy.unit == "provider":  # the server picks the holdout, and could single a provider out with it
            validation, (data, test) = validation[:0], self.holdings.own_test()
        figures = self.blueprint.score(self.holdings.data, validation, batch_size=size, prefix="val")
        figures |= self.blueprint.score(data, test, batch_size=size, prefix="test")
        if not figures:
            return Reply(Status.NO_DATA).encode()
        return Reply(examples=self.updater.told(len(validation) + len(test)), figures=figures).encode()

    def adapt(self, site: str, instruction: Instruction, body: bytes) -> bytes:
        if self._policy.allows("adaptation"):
            return self._adapt(site, instruction, body).encode()
        # The server picks the holdout, so even a failure or an empty split could tell it of one provider.
        try:
            if self._adapt(site, instruction, body).status is Status.NO_DATA:
                logger.warning("%s is too small to split, and can't adapt.", site)
        except Exception:
            logger.exception("%s failed to adapt.", site)
        return Reply().encode()

    def close(self) -> None:
        """Stop any work that is going on."""

    def _adapt(self, site: str, instruction: Instruction, body: bytes) -> Reply:
        share, reader = self.holdings.share(site), Reader(body)
        if not (len(share.train) and len(share.validation) and len(share.test)):
            return Reply(Status.NO_DATA)
        kept, key = Adapted(self._settings.state_path, self.plan.run, site), digest([body])
        if (result := kept.result(key)) is None:
            config = parse(AdaptConfig, json.loads(bytes(reader.sized())), section="adapt")
            weights = self._receiver.receive(bytes(reader.take(len(reader))), instruction.model, None)
            study = Adaptation(
                self.trainer, self.blueprint, self.holdings, site, config, batch_size=self.plan.evaluation_batch_size
            )
            chosen, best, scores = study.choose(weights, self._base(site, instruction).site_only)
            self.trainer.load(best.weights, best.site_only)
            result = {"chosen": chosen, "scores": scores}
            kept.save(key, result, dump_model(self.blueprint, best.weights), self.plan, self._settings)
        if not self._simulated:
            logger.info("%s chose %s. Its model and scores are in %s.", site, result["chosen"], kept.folder)
        examples = len(share.test) if self._policy.allows("examples") else 0
        return Reply(examples=examples, figures=result["scores"], payload=result["chosen"].encode())

    def _charge(self, site: str, instruction: Instruction) -> SiteState:
        """Pay for the instruction before the data is touched, since even a failure would tell something of it.

        The key of the sample and the noise is stored first. So a repeat after a crash makes the same release, and is
        free, while a repeat whose state is gone gets a new key and a new charge.
        """
        store, ledger, release = self._store(site), self._ledger(site), Mechanism.of(self.plan).release
        stored = store.load(instruction.token)
        if not (stored and ledger.holds(self.plan.run, site, stored.release_id)):
            check_budget(self.plan, self._policy, ledger, site, release)
            stored = SiteState(key=privacy_key(self.plan, instruction.round, site), release_id=secrets.token_hex(16))
            store.save(instruction, stored)
            ledger.charge([Charge(self.plan.run, site, stored.release_id, *release)])
        return stored

    def _answer(self, site: str, instruction: Instruction, body: bytes, stored: SiteState | None) -> bytes:
        stored = stored or SiteState()
        if stored.reply:
            return trimmed(Reply.decode(stored.reply), self._policy).encode()
        if not (len(self.holdings.share(site).train) or self._by_provider):
            return Reply(Status.NO_DATA).encode()
        base = self._base(site, instruction)
        received = self._receiver.receive(body, instruction.model, base.reference)
        reply, state = self.updater.update(site, instruction.round, received, base, stored.key)
        raw, state.release_id = reply.encode(), stored.release_id
        del reply  # a large model's update would otherwise be held twice while it is saved
        if self.blueprint.sends_patches:
            state.reference = received.vector
        if self._stores_replies:
            state.reply = raw
        if self._stores_replies or self.blueprint.sites_keep_state:
            self._store(site).save(instruction, state)
        return raw

    def _base(self, site: str, instruction: Instruction) -> SiteState:
        """The state after the last update that the server says it used."""
        if instruction.accepted == NO_TOKEN or not self.blueprint.sites_keep_state:
            return SiteState()
        state = self._store(site).load(instruction.accepted)
        if state is None:
            logger.warning("%s has lost its state for this run, and starts from an empty one.", site)
            return SiteState()
        return state

    def _ledger(self, site: str) -> Ledger:
        if site not in self._ledgers:
            self._ledgers[site] = Ledger(self._settings.ledger_path(site))
        return self._ledgers[site]

    def _store(self, site: str) -> SiteStore:
        root, device = self._settings.state_path, self.blueprint.device
        return SiteStore(root, self.plan.run, site, device, spare=self._outlives_rounds)
