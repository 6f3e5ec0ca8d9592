"""Adding up simulated sites' updates where they were trained, so that a worker hands back one sum and no updates."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from umbel.client.session import SiteSession
from umbel.client.site_work import SiteWork
from umbel.common.errors import WireError
from umbel.common.model.updates import Updates, add_widened
from umbel.common.partial_sum import PartialSum, SiteReply, Summed
from umbel.common.wire.binary import Reader
from umbel.common.wire.frames import Reply, Status, kind_of
from umbel.queries.train import read_beside_update
from umbel.queries.train.batch import Batch

_HELD_BYTES = 4 << 20


class Summing:
    """Builds the `PartialSum` of the sites that one worker is asked for in a round.

    An update is added only after its site's gate has released the reply, and only if the server will accept that reply.
    """

    def __init__(self, session: SiteSession) -> None:
        self._context = session.context
        self._shows_updates = session.environment.shows_updates
        self._total: PartialSum | None = None
        self._added: set[str] = set()

    def add(self, batch: Batch, raws: Mapping[str, bytes]) -> list[SiteReply]:
        """Add a batch's updates to the sum, and return the sites' replies `raws` with the sizes of what they omit."""
        rows = [row for row, work in enumerate(batch.works) if self._is_added(work, raws[work.site])]
        works = [batch.works[row] for row in rows]
        if works:
            self._add(works, batch.decoded.take(rows))
        omitted = {work.site: Summed(work.omitted or 0) for work in batch.works if _omits(work, raws[work.site])}
        if self._shows_updates:
            for row, work in zip(rows, works, strict=True):
                copy = batch.decoded.take([row]).matrix()[0].cpu().numpy()
                omitted[work.site] = omitted[work.site]._replace(copy=copy)
        return [SiteReply(raw, omitted.get(site)) for site, raw in raws.items()]

    def with_total(self, replies: Iterable[SiteReply], sites: Sequence[str]) -> Iterator[SiteReply]:
        """Yield the replies of these sites, with the sum attached to the last one whose update is in it.

        That reply and those after it are held back until it is known to be the last. If they grow large, they leave
        with the sum so far, and a new sum begins.
        """
        held: list[SiteReply] = []
        for site, reply in zip(sites, replies, strict=True):
            if site in self._added:
                yield from held
                held = [reply]
            elif not held:
                yield reply
            else:
                held.append(reply)
                if sum(len(each.raw) for each in held) > _HELD_BYTES:
                    yield from self._carrying(held)
                    held = []
        if held:
            yield from self._carrying(held)

    def _carrying(self, held: Sequence[SiteReply]) -> list[SiteReply]:
        """Return the replies that were held back, with the sum so far attached to the first."""
        raw, summed = held[0]
        assert summed is not None
        total, self._total = self._total, None
        return [SiteReply(raw, summed._replace(total=total)), *held[1:]]

    def _add(self, works: Sequence[SiteWork], updates: Updates) -> None:
        context = self._context
        if self._total is None:
            self._total = PartialSum(torch.zeros(context.layout.size, dtype=torch.float64, device=context.device))
        total = self._total
        weights = torch.tensor([work.weight for work in works], dtype=torch.float64)
        updates.add_to(total.updates, context.privacy.weights_in_sum(updates, weights))
        for work in works:
            self._added.add(work.site)
            total.sites.append(work.site)
            total.weight += work.weight
            for name, term in work.terms.items():
                summed, weight = total.terms.get(name) or (term.new_zeros(term.shape, dtype=torch.float64), 0)
                add_widened(summed.view(-1), term.reshape(-1), work.weight)
                total.terms[name] = summed, weight + work.weight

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
