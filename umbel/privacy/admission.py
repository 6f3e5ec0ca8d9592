"""A site's checks that a run's noise and secure sum meet the site's own policy, and what each release costs it."""

from collections import Counter
from typing import TYPE_CHECKING

from umbel.common.config.schema import Plan, SharedConfig
from umbel.privacy.accounting import epsilon, filter_epsilon
from umbel.privacy.ledger import Cost, Ledger
from umbel.privacy.secure_sum.roster import IdentityRoster
from umbel.privacy.secure_sum.thresholds import Thresholds, usual_colluders
from umbel.privacy.terms import Gap
from umbel.privacy.units import privacy_of

if TYPE_CHECKING:
    from umbel.client.settings import Policy


def pinned_roster(policy: "Policy") -> IdentityRoster | None:
    """Read the site's file of trusted peers for secure aggregation, or return None if its policy names no such file."""
    return IdentityRoster.read(policy.roster_path) if policy.roster_path else None


def own_thresholds(
    plan: Plan, policy: "Policy", roster: IdentityRoster | None, *, among_all: bool = False
) -> Thresholds:
    """Return a secure sum's thresholds, with at least as many colluders as the site's own policy assumes.

    The server can't lower that number. `among_all` asks for a sum over all the run's sites, and not a round's cohort.
    """
    colluders = policy.colluders
    if colluders is None:
        colluders = usual_colluders(len(roster.sites)) if roster else 0
    return Thresholds.of(plan, among_all=among_all).assuming(colluders)


def own_cost(plan: Plan, policy: "Policy") -> Cost:
    """Return the privacy cost that this site records in its ledger for one noised update of the run.

    The entry takes credit for sampling only if the site has a fixed reply time, as timing could reveal the sample.
    """
    cost = privacy_of(plan).mechanism.cost(_sure_shares(plan, policy))
    return cost._replace(secret_sample=policy.reply_seconds is not None)


def secret_noise_cost(plan: Plan, policy: "Policy") -> Cost | None:
    """Return the privacy cost of one update, or None unless the site itself adds noise that the server can't know."""
    return own_cost(plan, policy) if privacy_of(plan).noise_at_site and not plan.privacy.seeded else None


def policy_gaps(plan: Plan, policy: "Policy", ledger: Ledger) -> dict[Gap, bool]:
    """Return, for each weakness that a cheating server could use in a site's policy or ledger, if it applies."""
    cost = own_cost(plan, policy)
    return {
        Gap.POLICY: policy.epsilon is None or policy.unit != plan.privacy.unit,
        Gap.TIMING: not policy.bounds_time,
        Gap.VOID: bool(ledger.void_for(plan.privacy.unit)),
        Gap.PEERS: cost.claimed < cost.honest,
    }


def counted_unit(policy: "Policy", run: SharedConfig | None = None) -> str:
    """Return the level, such as "provider" or "example", at which a site adds up its epsilon over all runs.

    It is the policy's unit if the policy sets a total epsilon or demands the site's own noise. Otherwise it is
    "example" in an example-level `run`, and "provider" in any other.
    """
    if policy.epsilon or policy.strict:
        return policy.least_unit
    return "example" if run and run.privacy.unit == "example" else "provider"


def why_over_budget(plan: Plan, policy: "Policy", ledger: Ledger, site: str, cost: Cost) -> str:
    """Return why one more noised update would exceed the run's or the site's privacy budget, or "" if it would not."""
    privacy = plan.privacy
    if policy.max_releases and ledger.spent().total() >= policy.max_releases:
        return f"policy.max_releases: this site has made its {policy.max_releases} releases"
    if privacy.epsilon is not None:
        in_run = ledger.spent(site, run=plan.run) + Counter([cost.release])
        if epsilon(in_run, delta=privacy.delta, accountant=privacy.accountant) > privacy.epsilon:
            return f"privacy.epsilon: another round would pass the run's budget of {privacy.epsilon:g}"
    if policy.epsilon is not None:
        unit = counted_unit(policy)
        total = filter_epsilon(ledger.enforced(unit) + Counter([cost.enforced(unit)]), delta=policy.delta)
        if not total <= policy.epsilon:
            return f"policy.epsilon: another round would bring the site's total to {total:.3g} of {policy.epsilon:g}"
    return ""


def why_too_exposed(plan: Plan, policy: "Policy") -> str:
    """Return how the run would protect the site less well than its policy demands, or "" if it would not."""
    return _why_sum_is_weak(plan, policy) or _why_noise_is_weak(plan, policy)


def _why_sum_is_weak(plan: Plan, policy: "Policy") -> str:
    if not plan.secure_aggregation.enabled:
        return "policy.secure_aggregation: this site sends no update in the clear" if policy.secure_aggregation else ""
    limits = own_thresholds(plan, policy, pinned_roster(policy))
    if policy.secure_aggregation and not limits.lying:
        return "policy.secure_aggregation: this site needs secure_aggregation.adversary = 'lying'"
    if limits.threshold <= (policy.min_peers or 0):
        return (
            f"policy.min_peers: this site needs {policy.min_peers} others in every sum, and "
            f"secure_aggregation.threshold is {limits.threshold}"
        )
    flaw = limits.flaw()
    return f"policy.colluders: {flaw}" if flaw else ""


def _why_noise_is_weak(plan: Plan, policy: "Policy") -> str:
    privacy = plan.privacy
    kind = privacy_of(plan)
    if policy.least_unit not in kind.satisfies:
        return f"policy.unit: this site needs {policy.unit}-level privacy, and the run has {privacy.unit!r}"
    if policy.demands_privacy and privacy.seeded:
        return "policy.unit: this site refuses privacy.seeded, since seeded noise can be subtracted"
    if policy.epsilon and not (kind.noise_at_site and own_cost(plan, policy).bounds(policy.least_unit)):
        return "policy.epsilon: this site needs privacy.unit = 'client' with privacy.noise = 'distributed'"
    least = policy.min_noise_multiplier
    if (privacy.noise_multiplier or 0) < least:
        return f"policy.min_noise_multiplier: the run has {privacy.noise_multiplier}, under {least:g}"
    if kind.shares_noise and (sure := own_cost(plan, policy).enforced(kind.unit).noise_multiplier) < least:
        return f"policy.min_noise_multiplier: this site can be sure of only {sure:.4g}, under {least:g}"
    if plan.weighting == "examples" and kind.shares_noise:
        return "a count of examples would enter the sum without noise; set strategy.weighting=uniform"
    if plan.weighting == "examples" and not policy.allows("examples"):
        return "policy.figures: this site doesn't tell its number of examples; set strategy.weighting=uniform"
    return ""


def _sure_shares(plan: Plan, policy: "Policy") -> int:
    """Return how many sites' shares of distributed noise are sure to be in any sum with this site's update."""
    if not plan.secure_aggregation.enabled:
        return 1
    roster = pinned_roster(policy)
    limits = own_thresholds(plan, policy, roster)
    # Whoever made a site's key for it could impersonate that site, so a provisioned roster vouches for no peer.
    return max(1, limits.honest) if roster and limits.lying and not roster.provisioned else 1
