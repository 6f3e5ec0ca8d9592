"""A site's standing among its peers: its key, the roster that it has pinned, and whom it takes to collude."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from umbel.client.policy.refusal import Refusal
from umbel.client.settings import Policy, RuntimeSettings
from umbel.common.config.schema import Plan
from umbel.privacy.secure_sum.keys import own_identity, read_identity
from umbel.privacy.secure_sum.roster import IdentityRoster
from umbel.privacy.secure_sum.thresholds import Thresholds, usual_colluders


def pinned_roster(policy: Policy) -> IdentityRoster | None:
    """Read the site's roster, if it has one. An edit of the file is in force from the next message on."""
    return IdentityRoster.read(policy.roster_path) if policy.roster_path else None


def identity_of(site: str, settings: RuntimeSettings, roster: IdentityRoster | None) -> Ed25519PrivateKey:
    """Return the key that the site signs with: the provisioned one if its roster says so, and otherwise its own."""
    if roster and site in roster.provisioned and settings.provisioned_identity_path:
        return read_identity(settings.provisioned_identity_path)
    return own_identity(settings.state_path, site)


def own_thresholds(plan: Plan, policy: Policy, roster: IdentityRoster | None) -> Thresholds:
    """Return the run's thresholds, with as many colluders as the site itself assumes. A server can't lower that."""
    colluders = policy.colluders
    if colluders is None:
        colluders = usual_colluders(len(roster.sites)) if roster else 0
    return Thresholds.of(plan).assuming(colluders)


def claimed_honest(plan: Plan, policy: Policy) -> int:
    """Return how many sites' noise this one can be sure of in any sum that it is in, whatever the server does."""
    if not plan.secure_aggregation.enabled:
        return 1
    roster = pinned_roster(policy)
    limits = own_thresholds(plan, policy, roster)
    # Whoever provisioned could play any site whose key it has seen, so such a roster earns no credit for peers.
    return max(1, limits.honest) if roster and limits.lying and not roster.provisioned else 1


def check_secure_aggregation(plan: Plan, policy: Policy) -> None:
    """Refuse a run whose sum would hide the site less well than its policy demands."""
    if not plan.secure_aggregation.enabled:
        if policy.secure_aggregation:
            raise Refusal("policy.secure_aggregation: this site sends no update in the clear")
        return
    limits = own_thresholds(plan, policy, pinned_roster(policy))
    if policy.secure_aggregation and not limits.lying:
        raise Refusal("policy.secure_aggregation: this site needs secure_aggregation.adversary = 'lying'")
    if limits.threshold <= (policy.min_peers or 0):
        raise Refusal(
            f"policy.min_peers: this site needs {policy.min_peers} others in every sum, and "
            f"secure_aggregation.threshold is {limits.threshold}"
        )
    if flaw := limits.flaw():
        raise Refusal(f"policy.colluders: {flaw}")
