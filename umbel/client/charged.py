"""A run in which the site adds the noise, and so pays for each update from its own ledger."""

import logging
import secrets
from contextlib import nullcontext
from dataclasses import replace

from torch import Tensor

from umbel.client.policy.admission import check_budget, own_cost, undeclared_keys
from umbel.client.policy.refusal import Refusal
from umbel.client.policy.rehearsal import require_worst_case_fits
from umbel.client.policy.timing import fixed_time, require_no_overrun
from umbel.client.receiver import Received
from umbel.client.records.store import SiteState
from umbel.client.session import ClientSession
from umbel.client.work import DeviceFault, SiteWork
from umbel.common.model.devices import denormals_flushed
from umbel.common.wire.frames import Instruction, Reply
from umbel.privacy.ledger import Charge, Void
from umbel.privacy.randomness import privacy_key
from umbel.privacy.terms import Gap, Terms

logger = logging.getLogger(__name__)


class ChargedSession(ClientSession):
    """Pays before it touches the data, and tells the coordinator what it enforces."""

    def prepare(self, site: str) -> None:
        super().prepare(site)
        if self.context.privacy.needs_providers:
            self.client_data.providers(site)

    def join(self, site: str) -> bytes:
        return self._with_terms(site, super().join(site))

    def train(self, site: str, instruction: Instruction, body: bytes, *, steps: int = 0) -> bytes:
        with self._environment.ledger(site).locked():
            return self._with_terms(site, self._answer(site, instruction, body, self._charge(site, instruction)))

    def _before_data(self) -> None:
        require_worst_case_fits(self.context, self._policy)

    def _after_data(self) -> None:
        self._stores_replies = True  # each holds fresh noise
        if not self._policy.strict:
            return
        if keys := undeclared_keys(self.context.task, self._settings):
            logger.warning(
                "A server can set %s, and see whether the data loads. Fix them in site.toml.", ", ".join(keys)
            )
        if not self._regroups():
            return
        reason = "pooled data" if self._settings.pooled else "a number in task.providers"
        raise Refusal(f"policy.unit: {reason} is for trials, where one record less would regroup the others")

    def _regroups(self) -> bool:
        """Return whether a provider's records here depend on who else there is."""
        return self._settings.pooled or self._groups_at_random()

    def _groups_at_random(self) -> bool:
        return self.context.privacy.needs_providers and self.client_data.data.random_providers

    def _voided_by_update(self) -> str:
        if self.plan.privacy.seeded:
            return Void.BARE
        return Void.REGROUPED if self._regroups() else ""

    def _terms(self, site: str) -> Terms:
        policy = self._policy
        ledger = self._environment.ledger(site)
        cost = own_cost(self.plan, policy)
        found = {
            Gap.POLICY: policy.epsilon is None or policy.unit != self.plan.privacy.unit,
            Gap.TIMING: not policy.bounds_time,
            Gap.POOLED: self._settings.pooled,
            Gap.RANDOM_PROVIDERS: self._groups_at_random(),
            Gap.STACKED: self.updater.backend.size > 1,
            Gap.VOID: bool(ledger.void_for(self.plan.privacy.unit)),
            Gap.LOADING: policy.strict and bool(undeclared_keys(self.context.task, self._settings)),
            Gap.PEERS: cost.claimed < cost.honest,
        }
        return Terms(
            gaps=sum(gap for gap, applies in found.items() if applies),
            epsilon=policy.epsilon or 0,
            delta=policy.delta,
            releases=ledger.spent(site, run=self.plan.run).total(),
        )

    def _with_terms(self, site: str, raw: bytes) -> bytes:
        return replace(Reply.decode(raw), terms=self._terms(site).encode()).encode()

    def _charge(self, site: str, instruction: Instruction) -> SiteState:
        """Pay for the instruction before the data is touched, since even a failure would tell something of it.

        The key of the sample and the noise is stored first. So a repeat after a crash makes the same release, and is
        free, while a repeat whose state is gone gets a new key and a new charge.
        """
        store = self._store(site)
        ledger = self._environment.ledger(site)
        cost = own_cost(self.plan, self._policy)
        stored = store.load(instruction.token)
        if not (stored and ledger.holds(self.plan.run, site, stored.release_id)):
            require_no_overrun(self._policy, ledger)
            check_budget(self.plan, self._policy, ledger, site, cost)
            release_id = f"{instruction.token.hex()}-{secrets.token_hex(16)}"
            stored = SiteState(key=privacy_key(self.plan, instruction.round, site), release_id=release_id)
            store.save(instruction, stored)
            ledger.charge([Charge(self.plan.run, site, stored.release_id, cost)])
        return stored

    def _update(
        self, work: SiteWork, received: Received, instruction: Instruction, stored: SiteState
    ) -> tuple[Reply, SiteState]:
        noised = self._release(work, stored.key) if stored.noised is None else stored.noised
        work.privacy_state |= stored.privacy or {}
        try:
            reply, state = self.updater.encode(work, noised, received)
        except Exception:
            # The failure tells of the release, so a repeat must not make another one with the same noise.
            kept = SiteState(release_id=stored.release_id, noised=noised, privacy=work.privacy_state or None)
            self._store(work.site).save(instruction, kept)
            raise
        state.release_id = stored.release_id
        return reply, state

    def _release(self, work: SiteWork, key: bytes) -> Tensor:
        """Return the noised update that `key` has been paid for."""
        ledger = self._environment.ledger(work.site)
        require_no_overrun(self._policy, ledger)
        # A server could otherwise pick weights that are slow for one provider's records alone.
        arithmetic = denormals_flushed() if self._policy.reply_seconds else nullcontext()
        with arithmetic, fixed_time(self._policy, Void.REPLY_OVERRUN, lambda: ledger, self.plan.run) as stopwatch:
            work.key = key
            work.on_data = stopwatch.running
            try:
                return self.updater.train(work)
            except DeviceFault:
                ledger.void(Void.DEVICE_FAULT, run=self.plan.run)
                raise
