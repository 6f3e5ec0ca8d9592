"""The data of simulated sites that is loaded when a site is asked to train, and let go soon after."""

from functools import lru_cache
from pathlib import Path

from umbel.client.data import ClientData, Share
from umbel.client.policy.refusal import Refusal
from umbel.common.config.schema import Plan
from umbel.common.model.layout import Weights
from umbel.tasks.context import ModelContext
from umbel.tasks.splits.on_demand import OnDemandSites
from umbel.tasks.splits.partition import Indices
from umbel.training.job import Job

_MOST_KEPT = 1024  # sites whose data a process keeps, however large the cohort is


class OnDemandData(ClientData):
    """Gives each site a `ClientData` of its own, as a real site has, and keeps only those of the latest sites.

    It has no pooled `data`. The settings that would need that are refused in compatibility/cross_device.py.
    """

    def __init__(self, context: ModelContext, plan: Plan) -> None:
        self._context = context
        self._plan = plan
        self._sites = OnDemandSites(context.task, plan)
        # A site reads its data several times in a round, and the other sites of its client batch come between.
        self._own = lru_cache(min(2 * plan.clients.cohort, _MOST_KEPT))(self._load)
        self.faulty = set()

    def job(self, site: str, number: int, start: Weights) -> Job:
        return self._own(site).job(site, number, start)

    def told_count(self, site: str) -> int:
        return self._own(site).told_count(site)

    def share(self, site: str) -> Share:
        return self._own(site).share(site)

    def providers(self, site: str) -> dict[str, Indices]:
        return self._own(site).providers(site)

    def _load(self, site: str) -> ClientData:
        if site not in self._sites:
            raise Refusal(f"no site named {site!r} trains in this simulation")
        return ClientData(self._context, self._plan, pooled=False, data=self._sites.load(site))


def open_client_data(
    context: ModelContext, plan: Plan, *, pooled: bool, secret: str = "", saved: Path | None = None
) -> ClientData:
    """Return the data of the sites that this process runs. The arguments are those of `ClientData`."""
    if plan.clients.on_demand:
        return OnDemandData(context, plan)
    return ClientData(context, plan, pooled=pooled, secret=secret, saved=saved)
