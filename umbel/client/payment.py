"""Paying for an update from the site's own privacy ledger, before any data is touched."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from torch import Tensor

from umbel.client.policy.admission import undeclared_keys
from umbel.client.policy.refusal import Refusal
from umbel.client.policy.timing import fixed_time, require_no_overrun
from umbel.client.records.store import Ahead, SiteState
from umbel.client.request import SiteRequest
from umbel.client.session import SiteSession
from umbel.client.site_work import DeviceFault, SiteWork
from umbel.common.model.devices import denormals_flushed
from umbel.privacy.admission import own_cost, policy_gaps, secret_noise_cost, why_over_budget
from umbel.privacy.ledger import Charge, Void
from umbel.privacy.randomness import privacy_key
from umbel.privacy.terms import Gap, Terms

logger = logging.getLogger(__name__)


class NoPayment:
    """A site's privacy accounting in a run where the site adds no noise, and so charges nothing to its ledger.

    Attributes:
        stores_replies: Whether each reply is stored, so that a repeated instruction gets the same bytes.
        noised: Whether the updates carry noise that the coordinator can't know.
        voids: Why sending an update voids the total in the site's ledger, if it does.
    """

    noised = False
    voids: str = Void.BARE

    def __init__(self, session: SiteSession) -> None:
        self._session = session
        # A simulation can work a reply out again, unless under FedBuff the state that it came from is gone by then.
        moves_on = session.plan.round_kind.overlapping and session.components.sites_keep_state
        self.stores_replies = moves_on or not session.environment.repeats_exactly

    def pay(self, request: SiteRequest) -> SiteState:
        """Charge any privacy cost of a request to the ledger, and return the state stored by an earlier try at it."""
        stored = self._session.store(request.site).load(request.instruction.token) if self.stores_replies else None
        return stored or SiteState()

    def release(self, request: SiteRequest, work: SiteWork, stored: SiteState, train: Callable[[], Tensor]) -> Tensor:
        """Return the site's update by calling `train`, or reuse the noised one that an earlier try left in `stored`."""
        return train()

    def terms(self, site: str) -> bytes:
        """Return the encoded `Terms`: the site's budget and the caveats to its guarantee. Empty without noise."""
        return b""


class LedgerPayment(NoPayment):
    """Charges each differentially private update to the site's privacy ledger, in a run where sites add the noise.

    A repeated request gets the same update, and is not charged again.
    """

    def __init__(self, session: SiteSession) -> None:
        super().__init__(session)
        self._policy = session.policy
        self._plan = session.plan
        self.stores_replies = True  # each holds fresh noise
        settings = session.run.settings
        self._random_units = session.context.privacy.protects_nobody(session.client_data.data)
        regroups = settings.pooled or self._random_units  # a provider's records then depend on who else there is
        self._open_keys = undeclared_keys(session.context.task, settings) if self._policy.strict else []
        self.noised = secret_noise_cost(self._plan, self._policy) is not None
        if self.noised:
            self.voids = Void.REGROUPED if regroups else ""
        if self._open_keys:
            message = "A server can set %s, and see whether the data loads. Fix them in site.toml."
            logger.warning(message, ", ".join(self._open_keys), extra={"code": "unfixed-loading-keys"})
        if self._policy.strict and regroups:
            reason = "pooled data" if settings.pooled else "a number in task.providers"
            problem = f"policy.unit: {reason} is for trials, where one record less would regroup the others"
            raise Refusal(problem, code="providers-regroup")

    def pay(self, request: SiteRequest) -> SiteState:
        """Charge an update's privacy cost to the ledger, or refuse if the budget is spent. Return the stored state.

        This comes before the data is touched, since even a failure would tell something of it. The seed of the sampling
        and the noise is stored first, so a retry after a crash makes the same update and is free. If that seed is gone,
        the retry gets a new seed and a new charge.
        """
        site = request.site
        instruction = request.instruction
        store = self._session.store(site)
        ledger = self._session.environment.ledger(site)
        request.until_sent.enter_context(ledger.locked())
        cost = own_cost(self._plan, self._policy)
        stored = store.load(instruction.token)
        if not (stored and ledger.holds(self._plan.run, site, stored.release_id)):
            if store.has_replaced(instruction.accepted):  # so that no budget is spent on a round that can't be trained
                raise Ahead
            require_no_overrun(self._policy, ledger)
            if reason := why_over_budget(self._plan, self._policy, ledger, site, cost):
                raise Refusal(reason)
            release_id = f"{instruction.token.hex()}-{secrets.token_hex(16)}"
            stored = SiteState(key=privacy_key(self._plan, instruction.round, site), release_id=release_id)
            store.save(instruction, stored)
            ledger.charge([Charge(self._plan.run, site, stored.release_id, cost)])
        return stored

    def release(self, request: SiteRequest, work: SiteWork, stored: SiteState, train: Callable[[], Tensor]) -> Tensor:
        noised = self._timed(work, stored.key, train) if stored.noised is None else stored.noised
        work.privacy_state |= stored.privacy or {}
        work.next_state.release_id = stored.release_id
        kept = SiteState(release_id=stored.release_id, noised=noised, privacy=work.privacy_state or None)
        request.until_sent.enter_context(self._kept_on_failure(request, kept))
        return noised

    def terms(self, site: str) -> bytes:
        policy = self._policy
        ledger = self._session.environment.ledger(site)
        found = policy_gaps(self._plan, policy, ledger) | {
            Gap.POOLED: self._session.run.settings.pooled,
            Gap.RANDOM_PROVIDERS: self._random_units,
            Gap.STACKED: self._session.backend.size > 1,
            Gap.LOADING: bool(self._open_keys),
        }
        return Terms(
            gaps=sum(gap for gap, applies in found.items() if applies),
            epsilon=policy.epsilon or 0,
            delta=policy.delta,
            releases=ledger.spent(site, run=self._plan.run).total(),
        ).encode()

    def _timed(self, work: SiteWork, key: bytes, train: Callable[[], Tensor]) -> Tensor:
        """Train with the sample and noise that `key` seeds, and wait out any fixed reply time of the policy."""
        ledger = self._session.environment.ledger(work.site)
        require_no_overrun(self._policy, ledger)
        # A server could otherwise pick weights that are slow for one provider's records alone.
        arithmetic = denormals_flushed() if self._policy.reply_seconds else nullcontext()
        with arithmetic, fixed_time(self._policy, Void.REPLY_OVERRUN, lambda: ledger, self._plan.run) as stopwatch:
            work.key = key
            work.on_data = stopwatch.running
            try:
                return train()
            except DeviceFault:
                ledger.void(Void.DEVICE_FAULT, run=self._plan.run)
                raise

    @contextmanager
    def _kept_on_failure(self, request: SiteRequest, kept: SiteState) -> Iterator[None]:
        """Store the noised update if a later step, such as compression, fails before the reply is sent.

        The failure tells something of the update, so a repeat must not make another update with the same noise.
        """
        try:
            yield
        except Exception:
            self._session.store(request.site).save(request.instruction, kept)
            raise
