"""The checks of a site's privacy budget: what it has spent, and what an experiment would cost."""

import bisect
import math
from collections import Counter

from umbel.client.records.ledger import SiteLedger
from umbel.client.settings import SiteSettings
from umbel.common.config.schema import Config
from umbel.common.errors import UsageError
from umbel.experiment import make_plan
from umbel.privacy.accounting import epsilon, filter_epsilon
from umbel.privacy.admission import counted_unit, secret_noise_cost
from umbel.privacy.ledger import Void
from umbel.privacy.secure_sum.mode import sum_mode

TRIAL_RUN = "0" * 16  # the run id in a plan that is only tried out


def privacy_spent(settings: SiteSettings) -> str:
    """Say how many releases the site's privacy ledger holds, their total epsilon, and whether that total is void."""
    policy = settings.policy
    ledger = SiteLedger(settings)
    path = ledger.path

    def total(unit: str) -> str:
        spent = filter_epsilon(ledger.enforced(unit), delta=policy.delta)
        limit = f" of {policy.epsilon:g}" if policy.epsilon and unit == policy.unit else ""
        reasons = ledger.reasons_void(unit)
        void = f"; that total is void, since {' and '.join(reasons)}" if reasons else ""
        return f"epsilon {spent:.3g}{limit}{void}"

    held = f"the ledger holds {ledger.spent().total()} releases" if path.exists() else f"no ledger yet in {path.parent}"
    unit = counted_unit(policy)
    not_for_providers = ledger.void_for("provider")
    if Void.EXAMPLES not in not_for_providers:
        return f"unit {policy.unit}; {held}, {total(unit)}"
    larger = policy.least_unit if policy.epsilon and not policy.strict else "provider"
    return f"unit {policy.unit}; {held}. For examples, {total('example')}. For {larger}s, {total(larger)}"


def experiment_cost(settings: SiteSettings, config: Config) -> str:
    """Say what total epsilon the site would reach if it trained in every round of the experiment.

    Raise `UsageError` if the site's `policy.epsilon` or `policy.max_releases` doesn't cover that many rounds.
    """
    policy = settings.policy
    privacy = config.privacy
    if (each := secret_noise_cost(make_plan(config, TRIAL_RUN), policy)) is None:
        return f"this site would take part, and send its updates {sum_mode(config).form}, without secret noise"
    unit = counted_unit(policy, config)
    spent = SiteLedger(settings).enforced(unit)

    def in_run(rounds: int) -> float:
        return epsilon({each.release: rounds}, delta=privacy.delta, accountant=privacy.accountant)

    def total(rounds: int) -> float:
        return filter_epsilon(spent + Counter({each.enforced(unit): rounds}), delta=policy.delta)

    rounds = config.rounds
    if privacy.epsilon:  # the run's own budget may stop it sooner
        rounds = bisect.bisect_right(range(1, rounds + 1), privacy.epsilon, key=in_run)
    affordable = bisect.bisect_right(range(1, rounds + 1), policy.epsilon or math.inf, key=total)
    if policy.max_releases and spent.total() + rounds > policy.max_releases:
        raise UsageError(
            f"policy.max_releases covers only {max(0, policy.max_releases - spent.total())} more round(s).",
            code="budget-too-small",
        )
    cost = f"{rounds} rounds would bring its total to epsilon {total(rounds):.3g}"
    if affordable < rounds:
        raise UsageError(
            f"policy.epsilon = {policy.epsilon:g} covers only {affordable} more round(s): {cost}.",
            code="budget-too-small",
        )
    return f"this site would take part; {cost}"
