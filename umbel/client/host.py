"""Admitting runs at a site, and keeping the current run's model and data in memory between instructions."""

from umbel import assembly
from umbel.client.environment import Environment
from umbel.client.policy.admission import admit, require_allowed_action, settings_for
from umbel.client.policy.approvals import Approvals
from umbel.client.policy.data_terms import with_own_folds
from umbel.client.policy.refusal import NeedsPlan, Refusal, require_known
from umbel.client.policy.timing import fixed_time, require_no_overrun
from umbel.client.records.plans import StoredPlans
from umbel.client.records.pruning import require_unpruned
from umbel.client.request import AdmittedRun, SiteRequest
from umbel.client.session import SiteSession
from umbel.client.settings import RuntimeSettings
from umbel.common.config.plans import plan_table
from umbel.common.config.schema import Plan
from umbel.common.config.settings import MAX_TOML_BYTES, parse
from umbel.common.errors import UsageError, WireError
from umbel.common.model.layout import digest
from umbel.privacy.ledger import Void
from umbel.tasks.context import build_task


class Host:
    """Checks each run's plan against the site's policy, and keeps one run's model and data in memory at a time."""

    def __init__(self, settings: RuntimeSettings, environment: Environment) -> None:
        self.settings = settings
        self.environment = environment
        self._plans = StoredPlans(settings.state_path)
        self._current: tuple[bytes, SiteSession] | None = None  # the plan's digest, and its session

    def admit_sent_plan(self, request: SiteRequest) -> AdmittedRun:
        """Accept or refuse the run whose settings are in this request, after checking their hash and the policy."""
        raw = bytes(request.body)
        if len(raw) > MAX_TOML_BYTES or digest([raw]) != request.instruction.plan:
            raise WireError("the plan doesn't match its digest")
        return self.admit(request, raw)

    def keep_sent_plan(self, request: SiteRequest) -> None:
        """Store the plan that is the request's body, so that later instructions need only name it."""
        self._plans.keep(request.instruction.plan, bytes(request.body))

    def admit(self, request: SiteRequest, raw: bytes = b"") -> AdmittedRun:
        """Return the run that the request names, if the site's policy and its operator let it in.

        `raw` is the run's plan, if the server has just sent it. Otherwise the site must have it stored.
        """
        key = request.instruction.plan
        if self._current and self._current[0] == key:
            request.run = self._current[1].run
            request.plan = request.run.plan
            require_allowed_action(request.plan, request.instruction.action)
            if self.environment.has_operator:  # an operator may prune a run while the site is running
                require_unpruned(self.settings.state_path, request.plan.run)
            return request.run
        raw = raw or self._plans.raw(key)
        if digest([raw]) != key:
            raise NeedsPlan("the run's plan is lost")
        try:
            require_known(Plan, table := plan_table(raw))
            request.plan = plan = parse(Plan, table)
        except UsageError as error:
            raise Refusal(f"it can't read the plan, so it may need a newer Umbel: {error}") from None
        require_allowed_action(plan, request.instruction.action)
        admit(plan, settings := settings_for(plan, self.settings))
        require_unpruned(self.settings.state_path, plan.run)
        if plan.round_kind.exchanges_models and not self.environment.resident:
            raise Refusal(
                "QuAFL trains between messages, and a stock SuperNode keeps no process alive for that; "
                "start this site with `umbel site`, or set strategy.name=fedbuff"
            )
        if settings.policy.needs_approval:
            Approvals(settings.state_path).require(plan, build_task(plan, settings.task).columns_read())
        request.run = assembly.admitted_run(with_own_folds(plan, settings), settings)
        return request.run

    def session(self, request: SiteRequest) -> SiteSession:
        """Return the session of the request's run, and load its model and data if another run's are in memory."""
        run = request.admitted()
        if self._current is None or self._current[0] != request.instruction.plan:
            policy = self.settings.policy
            site = request.site
            if policy.strict:
                require_no_overrun(policy, self.environment.ledger(site))
            with fixed_time(policy, Void.LOAD_OVERRUN, lambda: self.environment.ledger(site), run.plan.run) as loading:
                with loading.running():
                    self.close()  # frees the last run's model and data before the next are built
                session = assembly.open_session(run, self.environment, loading)
                with loading.running():
                    session.prepare(site)
            self._current = request.instruction.plan, session
        return self._current[1]

    def close(self) -> None:
        """Stop any background work, and let go of the current run's model and data."""
        if self._current:
            self._current[1].learner.close()
            self._current[1].trainer.close()
        self._current = None
