"""Keeping a coordinator from getting a peer's sums out of two exact totals whose plans name nearly the same sites.

Such totals are those of a table's statistics, and those of an exact fit.

The site that a plan leaves out never hears of that plan, so only the others can refuse it. Each site that pins a roster
therefore remembers the sets of sites with which it has summed. This goes by the plans: a coordinator that names a site
and then drops it from a sum gets past it, as docs/validation.md says.
"""

import json
from pathlib import Path

from umbel.client.policy.refusal import Refusal
from umbel.client.settings import RuntimeSettings
from umbel.common.config.schema import Plan
from umbel.common.storage.files import safe_name, write_atomic
from umbel.common.storage.run_status import read_json
from umbel.common.wire.frames import printable
from umbel.privacy.admission import pinned_roster
from umbel.privacy.secure_sum.thresholds import LEAST_SITES

SITE_SETS_FORMAT = 1


def require_hidden_peers(plan: Plan, settings: RuntimeSettings) -> None:
    """Refuse an exact total whose sites differ from an earlier one's by fewer than any sum of this site must have."""
    if not (sites := _sites_of(plan, settings)):
        return
    policy = settings.policy
    least = max(LEAST_SITES, (policy.min_peers or 0) + 1)
    for earlier in _summed_with(plan, settings):
        differing = sites.symmetric_difference(earlier)
        exposed = sorted(differing - set(policy.revealed_peers))
        if exposed and len(differing) < least:
            raise Refusal(
                printable(
                    f"policy.revealed_peers: this and an earlier study would reveal the sums of {', '.join(exposed)}"
                    ". Keep the earlier study's sites, or get those operators' consent and have it listed there"
                ),
                code="reveals-peer",
            )


def remember_sites(plan: Plan, settings: RuntimeSettings) -> None:
    """Note the sites of an exact total before this site adds to it. Another study may have begun since it joined."""
    require_hidden_peers(plan, settings)
    known = _summed_with(plan, settings)
    if (sites := sorted(_sites_of(plan, settings))) and sites not in known:
        stored = {"format": SITE_SETS_FORMAT, "sets": [*known, sites]}
        write_atomic(_path(plan, settings), json.dumps(stored).encode())


def _sites_of(plan: Plan, settings: RuntimeSettings) -> set[str]:
    """Return the sites whose sums a plan adds up, or none if this site has no peers to protect or sends no sums."""
    if settings.pooled or plan.external or not (roster := pinned_roster(settings.policy)):
        return set()
    if plan.clients.sites is None and plan.clients.count < len(roster.sites):
        raise Refusal(
            f"clients.sites: this study of fewer than the roster's {len(roster.sites)} sites must name them",
            code="unnamed-peers",
        )
    return set(roster.sites).intersection(plan.clients.sites or roster.sites)


def _summed_with(plan: Plan, settings: RuntimeSettings) -> list[list[str]]:
    return read_json(_path(plan, settings)).get("sets", [])


def _path(plan: Plan, settings: RuntimeSettings) -> Path:
    name = "task" if plan.site_data is None else f"data-{safe_name(plan.site_data)}"
    return settings.state_path / "site-sets" / f"{name}.json"
