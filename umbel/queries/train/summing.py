"""Adding up simulated sites' updates where they were trained, so that a worker hands back one sum and no updates."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from umbel.client.session import SiteSession
from umbel.client.site_work import SiteWork
from umbel.common.errors import WireError
from umbel.common.model.updates import add_widened
from umbel.common.partial_sum import PartialSum, SiteReply, Summed
from umbel.common.wire.binary import Reader
from umbel.common.wire.frames import Reply, Status, kind_of
from umbel.queries.train import read_beside_update
from umbel.queries.train.batch import Batch


class Summing:
    """Builds the `PartialSum` of the sites that one worker is asked for in a round.

    An update is added only after its site's gate has released the reply, and only if the server will accept that reply.
    """

    def __init__(self, session: SiteSession) -> None:
        self._context = session.context
        self._total = PartialSum(
            torch.zeros(self._context.layout.size, dtype=torch.float64, device=self._context.device)
        )

    def add(self, batch: Batch, raws: Mapping[str, bytes]) -> list[SiteReply]:
        """Add a batch's updates to the sum, and return the sites' replies `raws` with the sizes of what they omit."""
        rows = [row for row, work in enumerate(batch.works) if self._is_added(work, raws[work.site])]
        works = [batch.works[row] for row in rows]
        total = self._total
        if works:
            updates = batch.decoded.take(rows)
            weights = torch.tensor([work.weight for work in works], dtype=torch.float64)
            updates.add_to(total.updates, self._context.privacy.weights_in_sum(updates, weights))
        for work in works:
            total.sites.append(work.site)
            total.weight += work.weight
            for name, term in work.terms.items():
                summed, weight = total.terms.get(name) or (torch.zeros_like(term, dtype=torch.float64).contiguous(), 0)
                add_widened(summed.view(-1), term.reshape(-1), work.weight)
                total.terms[name] = summed, weight + work.weight
        omitted = {work.site: Summed(work.omitted or 0) for work in batch.works if _omits(work, raws[work.site])}
        return [SiteReply(raw, omitted.get(site)) for site, raw in raws.items()]

    def with_total(self, replies: Iterable[SiteReply], sites: Sequence[str]) -> Iterator[SiteReply]:
        """Yield the replies of these sites once all are made, with the sum attached to that of its first site."""
        for site, reply in zip(sites, list(replies), strict=True):
            if reply.summed and [site] == self._total.sites[:1]:
                reply = SiteReply(reply.raw, reply.summed._replace(total=self._total))
            yield reply

    def _is_added(self, work: SiteWork, raw: bytes) -> bool:
        """Return whether a site's reply omits its update, and passes the checks that the server will make of it."""
        if not _omits(work, raw):
            return False
        try:
            reply = Reply.decode(raw)
            reader = Reader(reply.payload, self._context.device)
            read_beside_update(self._context, reply, reader, work.weights, work.sent.weights.buffers)
        except WireError:
            return False
        return True


def _omits(work: SiteWork, raw: bytes) -> bool:
    return work.omitted is not None and kind_of(raw) == Status.OK
