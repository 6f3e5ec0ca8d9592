"""A site's answer to each instruction of a run: what it is built on, what it costs and what is saved."""

import json
import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from torch import Tensor

from umbel.client.adaptation import Adaptation
from umbel.client.adapted import Adapted
from umbel.client.data import ClientData
from umbel.client.policy import check_budget, trimmed, undeclared_keys
from umbel.client.providers import DeviceFault
from umbel.client.receiver import Receiver
from umbel.client.refusal import Refusal, require_known
from umbel.client.rehearsal import require_worst_case_fits
from umbel.client.run_record import RunRecord
from umbel.client.settings import RuntimeSettings
from umbel.client.store import SiteState, SiteStore
from umbel.client.timing import Stopwatch, fixed_time, require_no_overrun
from umbel.client.update import ClientUpdate, Probe
from umbel.common.config.schema import AdaptConfig, Plan
from umbel.common.config.settings import parse
from umbel.common.model.devices import pick_device
from umbel.common.model.layout import Weights, digest
from umbel.common.protocol.binary import Reader
from umbel.common.protocol.wire import NO_TOKEN, Action, Greeting, Instruction, Reply, Status
from umbel.privacy.ledger import Charge, Ledger, Void
from umbel.privacy.mechanism import Mechanism
from umbel.privacy.randomness import privacy_key
from umbel.privacy.terms import GAPS, RELEASES, Gap, Terms
from umbel.tasks.context import Loaded, ModelContext
from umbel.tasks.models import dump_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Simulated:
    """What a simulation adds to a site."""

    probe: Probe
    loaded: Loaded


class ClientSession:
    """One run's resident model and data, and the work on them for any site of this process."""

    def __init__(
        self,
        plan: Plan,
        settings: RuntimeSettings,
        *,
        open_ledger: Callable[[str], Ledger],
        loading: Stopwatch,
        simulated: Simulated | None = None,
    ) -> None:
        """`loading` runs while the data is read."""
        self.plan = plan
        self._settings = settings
        self._policy = settings.policy
        self._simulated = simulated
        self._ledger = open_ledger
        self._by_provider = plan.privacy.unit == "provider"
        self._record = RunRecord.open(settings.state_path, plan, strict=self._policy.strict)
        device = pick_device(settings.device or plan.train.device, gpus=plan.train.gpus)
        self.context = ModelContext(
            plan, device, task_keys=settings.task, loaded=simulated.loaded if simulated else None
        )
        require_worst_case_fits(self.context, self._policy)
        with loading.running():
            self.client_data = ClientData(self.context, plan, pooled=settings.pooled, secret=self._record.secret)
        self._check_providers()
        probe = simulated.probe if simulated else None
        self.updater = ClientUpdate(plan, self._policy, self.context, self.client_data, probe=probe)
        self.trainer = self.updater.trainer
        self._receiver = Receiver(self.context)
        # A simulation repeats its work exactly, so it stores a reply only if that holds fresh noise, or if the state
        # that it came from may be gone by then.
        self._outlives_rounds = plan.strategy == "fedbuff"
        moves_on = self._outlives_rounds and self.context.sites_keep_state
        self._stores_replies = self._by_provider or simulated is None or moves_on

    @contextmanager
    def stacked(self, sites: Sequence[str], instruction: Instruction, body: bytes) -> Iterator[None]:
        """Train sites as one batch, ahead of their answers. The first one's instruction and body give the weights."""
        with ExitStack() as stack:
            with suppress(Exception):  # each site then meets that error by itself
                start = self._receiver.receive(body, instruction.model, self._base(sites[0], instruction).reference)
                stack.enter_context(self.updater.stacked(sites, instruction.round, start))
            yield

    def prepare(self, site: str) -> None:
        """Split and group the site's data now, so that no later answer takes time for it."""
        if self._by_provider:
            self.client_data.providers(site)

    def join(self, site: str, instruction: Instruction) -> bytes:
        # Under provider privacy an empty site sends noise like any other: that it is empty is a fact of the data.
        has_data = bool(len(self.client_data.share(site).train)) or self._by_provider
        terms = b""
        if self._by_provider:
            own = self._terms(site)
            told = own.gaps if instruction.asks_terms else None
            self._record = self._record.having_told(told, self._settings.state_path, self.plan)
            terms = own.model_dump_json().encode() if instruction.asks_terms else b""
        context = self.context
        digests = context.fingerprint, context.initial_digest, context.code_digest
        return Reply(payload=Greeting(site, *digests, has_data, terms).encode()).encode()

    def train(self, site: str, instruction: Instruction, body: bytes, *, steps: int = 0) -> bytes:
        if not self._by_provider:
            stored = self._store(site).load(instruction.token) if self._stores_replies else None
            return self._answer(site, instruction, body, stored)
        with self._ledger(site).locked():
            return self._with_news(site, self._answer(site, instruction, body, self._charge(site, instruction)))

    def evaluate(self, site: str, instruction: Instruction, body: bytes) -> bytes:
        if not self._policy.allows("evaluation"):
            return Reply.problem(Status.FAILED, "policy.figures: its scores stay at the site").encode()
        base = self._base(site, instruction)
        self.trainer.load(self._receiver.receive(body, instruction.model, base.reference), base.site_only)
        if self._policy.strict:  # the server picks the holdout, and could single a provider out with it
            data, test = self.client_data.own_test()
            validation = test[:0]
        else:
            data, test = self.client_data.test(site)
            validation = self.client_data.share(site).validation
        size = self.plan.evaluation_batch_size
        metrics = self.context.score(self.client_data.data, validation, batch_size=size, prefix="val")
        metrics |= self.context.score(data, test, batch_size=size, prefix="test")
        if not metrics:
            return Reply(Status.NO_DATA).encode()
        return Reply(examples=self.updater.told(len(validation) + len(test)), metrics=metrics).encode()

    def adapt(self, site: str, instruction: Instruction, body: bytes) -> bytes:
        if self._policy.strict:  # even the time that it takes depends on the data
            Adapted(self._settings.state_path, self.plan.run, site).put_off(instruction, body)
            logger.warning("%s was asked to adapt. To do so, stop the site and run `umbel site --adapt`.", site)
            return Reply().encode()
        if self._policy.allows("adaptation"):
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
        if action is Action.TRAIN and (not self._by_provider or self.plan.privacy.seeded):
            return Void.BARE
        if action is Action.TRAIN:
            return Void.REGROUPED if self._settings.pooled or self.client_data.data.random_providers else ""
        return Void.SCORES if reply.metrics and self.plan.clients.holdout and not self._policy.strict else ""

    def close(self) -> None:
        """Stop any work that is going on."""

    def _adapt(self, site: str, instruction: Instruction, body: bytes) -> Reply:
        share = self.client_data.share(site)
        reader = Reader(body)
        if not (len(share.train) and len(share.validation) and len(share.test)):
            return Reply(Status.NO_DATA)
        kept = Adapted(self._settings.state_path, self.plan.run, site)
        key = digest([body])
        if (result := kept.result(key)) is None:
            table = json.loads(bytes(reader.sized()))
            require_known(AdaptConfig, table, section="adapt")
            config = parse(AdaptConfig, table, section="adapt")
            weights = self._receiver.receive(bytes(reader.take(len(reader))), instruction.model, None)
            study = Adaptation(
                self.trainer, self.context, self.client_data, site, config, batch_size=self.plan.evaluation_batch_size
            )
            chosen, best, scores = study.choose(weights, self._base(site, instruction).site_only)
            self.trainer.load(best.weights, best.site_only)
            result = {"chosen": chosen, "scores": scores}
            kept.save(key, result, dump_model(self.context, best.weights), self.plan, self._settings)
        if not self._simulated:
            logger.info("%s chose %s. Its model and scores are in %s.", site, result["chosen"], kept.folder)
        examples = len(share.test) if self._policy.allows("examples") else 0
        return Reply(examples=examples, metrics=result["scores"], payload=result["chosen"].encode())

    def _check_providers(self) -> None:
        """Refuse, at a strict site, providers whose records depend on who else is there."""
        if not self._policy.strict:
            return
        if keys := undeclared_keys(self.context.task, self.plan, self._settings):
            logger.warning("The server sets %s, and sees whether the data then loads. Fix them in site.toml.", keys)
        if not (self._settings.pooled or self.client_data.data.random_providers):
            return
        reason = "pooled data" if self._settings.pooled else "a number in task.providers"
        if not self._record.adopted:
            raise Refusal(f"policy.unit: {reason} is for trials, where one record less would regroup the others")
        logger.warning("This run goes on as it began, but with %s its guarantee protects nobody.", reason)

    def _terms(self, site: str) -> Terms:
        policy = self._policy
        ledger = self._ledger(site)
        found = {
            Gap.POLICY: policy.epsilon is None,
            Gap.TIMING: not policy.bounds_time,
            Gap.POOLED: self._settings.pooled,
            Gap.RANDOM_PROVIDERS: self.client_data.data.random_providers,
            Gap.STACKED: self.updater.provider_stack > 1,
            Gap.VOID: bool(ledger.voids),
            Gap.LOADING: policy.strict and bool(undeclared_keys(self.context.task, self.plan, self._settings)),
        }
        return Terms(
            gaps=sum(gap for gap, applies in found.items() if applies),
            epsilon=policy.epsilon or 0,
            delta=policy.delta,
            releases=ledger.spent(site, run=self.plan.run).total(),
        )

    def _with_news(self, site: str, raw: bytes) -> bytes:
        """Add to a reply what the coordinator can't know: a gap that is new, or that an instruction was paid twice."""
        if self._record.told_gaps is None:
            return raw
        terms = self._terms(site)
        instructions = {name.partition("-")[0] for name in self._ledger(site).release_ids(self.plan.run, site)}
        if terms.releases == len(instructions) and not terms.gaps & ~self._record.told_gaps:
            return raw
        return replace(Reply.decode(raw), metrics={RELEASES: terms.releases, GAPS: terms.gaps}).encode()

    def _charge(self, site: str, instruction: Instruction) -> SiteState:
        """Pay for the instruction before the data is touched, since even a failure would tell something of it.

        The key of the sample and the noise is stored first. So a repeat after a crash makes the same release, and is
        free, while a repeat whose state is gone gets a new key and a new charge.
        """
        store = self._store(site)
        ledger = self._ledger(site)
        release = Mechanism.of(self.plan).release
        stored = store.load(instruction.token)
        if not (stored and ledger.holds(self.plan.run, site, stored.release_id)):
            require_no_overrun(self._policy, ledger)
            check_budget(self.plan, self._policy, ledger, site, release)
            release_id = f"{instruction.token.hex()}-{secrets.token_hex(16)}"
            stored = SiteState(key=privacy_key(self.plan, instruction.round, site), release_id=release_id)
            store.save(instruction, stored)
            ledger.charge([Charge(self.plan.run, site, stored.release_id, *release)])
        return stored

    def _answer(self, site: str, instruction: Instruction, body: bytes, stored: SiteState | None) -> bytes:
        stored = stored or SiteState()
        if stored.reply:
            return trimmed(Reply.decode(stored.reply), self._policy).encode()
        if not (self._by_provider or len(self.client_data.share(site).train)):
            return Reply(Status.NO_DATA).encode()
        base = self._base(site, instruction)
        received = self._receiver.receive(body, instruction.model, base.reference)
        noised = self._release(site, instruction, received, base, stored) if self._by_provider else None
        try:
            reply, state = self.updater.update(site, instruction.round, received, base, noised)
        except Exception:
            if noised is not None:  # the failure tells of it, so a repeat must not make another with the same noise
                self._store(site).save(instruction, SiteState(release_id=stored.release_id, noised=noised))
            raise
        raw = reply.encode()
        state.release_id = stored.release_id
        del reply  # a large model's update would otherwise be held twice while it is saved
        if self.context.sends_patches:
            state.reference = received.vector
        if self._stores_replies:
            state.reply = raw
        if self._stores_replies or self.context.sites_keep_state:
            self._store(site).save(instruction, state)
        return raw

    def _release(
        self, site: str, instruction: Instruction, received: Weights, base: SiteState, stored: SiteState
    ) -> Tensor:
        """Return the noised mean of a sample of providers, which `stored` has paid for."""
        if stored.noised is not None:
            return stored.noised
        ledger = self._ledger(site)
        require_no_overrun(self._policy, ledger)
        with fixed_time(self._policy, Void.REPLY_OVERRUN, lambda: ledger, self.plan.run) as watch, watch.running():
            try:
                total = self.updater.provider_sum(site, instruction.round, received, base, stored.key)
            except DeviceFault:
                ledger.void(Void.DEVICE_FAULT, run=self.plan.run)
                raise
        return total.result().to(received.vector.dtype)

    def _base(self, site: str, instruction: Instruction) -> SiteState:
        """The state after the last update that the server says it used."""
        if instruction.accepted == NO_TOKEN or not self.context.sites_keep_state:
            return SiteState()
        state = self._store(site).load(instruction.accepted)
        if state is None:
            logger.warning("%s has lost its state for this run, and starts from an empty one.", site)
            return SiteState()
        return state

    def _store(self, site: str) -> SiteStore:
        root = self._settings.state_path
        device = self.context.device
        return SiteStore(root, self.plan.run, site, device, spare=self._outlives_rounds)
