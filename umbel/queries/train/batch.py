"""The sites whose updates go through the stages together: one at a real site, and a client batch in a simulation."""

from collections.abc import Callable, Sequence

from umbel.client.site_work import SiteWork
from umbel.common.model.updates import Updates
from umbel.common.round import Stage


class Batch:
    """Several sites' work on one round, with their updates as tensors. A site that fails drops out alone.

    Args:
        works: The sites that have trained.
        updates: Their updates, in the same order.
        summed: Whether the updates go into a partial sum, so that no bytes need be made of them.

    Attributes:
        works: The sites that have not failed so far.
        updates: Their updates, as the stages so far have left them. The codec is given these.
        decoded: What the server decodes of each update, once the codec's stage has run.
    """

    def __init__(self, works: Sequence[SiteWork], updates: Updates, *, summed: bool = False) -> None:
        self.session = works[0].session
        self.works = works
        self.updates = updates
        self.decoded = updates
        self.summed = summed

    def run(self, stages: Sequence[Stage["Batch"]]) -> None:
        """Take the updates through the stages. An exception is kept as the `error` of each site that it concerns."""
        for stage in stages:
            self._drop_failed()
            if not self.works:
                return
            try:
                stage(self)
            except Exception as error:
                for work in self.works:
                    work.error = error
        self._drop_failed()

    def for_each(self, step: Callable[[SiteWork, int], None]) -> None:
        """Call `step` with each site's work and its row in the updates. An exception fails only that site."""
        for row, work in enumerate(self.works):
            try:
                step(work, row)
            except Exception as error:
                work.error = error

    def _drop_failed(self) -> None:
        rows = [row for row, work in enumerate(self.works) if work.error is None]
        if len(rows) < len(self.works):
            self.works = [self.works[row] for row in rows]
            self.updates = self.updates.take(rows)
            self.decoded = self.decoded.take(rows)
