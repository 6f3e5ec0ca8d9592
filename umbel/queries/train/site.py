"""A round of training at the sites: at a real site alone, or at many simulated ones together."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from umbel.client.payment import NoPayment
from umbel.client.records.store import SiteState
from umbel.client.request import SiteRequest
from umbel.client.session import SiteLearner, SiteSession
from umbel.client.site_work import SiteWork
from umbel.common.model.layout import Weights
from umbel.common.model.updates import Updates
from umbel.common.partial_sum import SiteReply
from umbel.common.round import Answer, Declined, Stage
from umbel.common.wire.frames import Reply, Status
from umbel.queries.train.batch import Batch
from umbel.queries.train.summands import UpdateSummands
from umbel.queries.train.summing import Summing
from umbel.tasks.lora import in_turn
from umbel.training.backends import Outcome
from umbel.training.job import TrainedBatch

# The built updates that go through the stages at once. On a CPU they should stay in its cache from stage to stage.
_STAGE_BYTES = {"cpu": 4 << 20, "cuda": 1 << 30}


class SiteTraining(SiteLearner):
    """Runs a round at a site: charges any privacy cost, trains with any clipping and noise, and encodes the update.

    Args:
        session: The site's model and data.
        payment: Pays for each update, where the site adds the noise.
        stages: What is done to the updates, in order, such as error feedback and compression.
        summands: The layout of the secure sum in each of the rounds' turns. It is empty if the run has no such sum.
        in_batches: Whether a simulation may work on several sites at once.
    """

    def __init__(
        self,
        session: SiteSession,
        payment: NoPayment,
        stages: Sequence[Stage[Batch]],
        summands: Sequence[UpdateSummands],
        *,
        in_batches: bool,
    ) -> None:
        super().__init__(session)
        self._payment = payment
        self._stages = stages
        self._summands = summands
        self._in_batches = in_batches
        self._ahead: dict[str, SiteWork] = {}  # the work of sites that have only trained in a client batch
        self._done: dict[str, SiteWork] = {}  # the work of sites that have been through the stages in a client batch

    def answer(self, request: SiteRequest) -> Answer:
        payment = self._payment
        stored = payment.pay(request)
        if stored.reply:
            answer = Answer(Reply.decode(stored.reply))
        elif not self.session.has_data(request.site):
            raise Declined(Status.NO_DATA)
        else:
            work = self._done.pop(request.site, None) or self._work_alone(request, stored)
            if work.error:
                raise work.error
            answer = Answer(work.contribution, save=partial(self._save, request, work.sent.weights, work.next_state))
            if self._summands:
                answer.summands = partial(in_turn(self._summands, work.round).of_site, work.sum_format, work.weight)
                answer.legend = {"weight": work.weight}
        return replace(answer, terms=self.terms(request.site), noised=payment.noised, voids=payment.voids)

    def answer_together(
        self, requests: Sequence[SiteRequest], release: Callable[[SiteRequest], bytes]
    ) -> Iterator[SiteReply]:
        if not self._in_batches:
            return super().answer_together(requests, release)
        count = math.ceil(len(requests) / self.session.backend.size)  # of client batches, which are of nearly one size
        ends = [len(requests) * number // count for number in range(count + 1)]
        parts = (requests[start:end] for start, end in itertools.pairwise(ends))
        if self._payment.stores_replies:
            return (reply for part in parts for reply in self._answer_with_noise(part, release))
        summing = None
        if requests[0].message.summed and not self.session.components.uplink.needs_bytes:
            summing = Summing(self.session)
        replies = (reply for part in parts for reply in self._answer_batch(part, release, summing))
        return summing.with_total(replies, [request.site for request in requests]) if summing else replies

    def terms(self, site: str) -> bytes:
        return self._payment.terms(site)

    def _work_alone(self, request: SiteRequest, stored: SiteState) -> SiteWork:
        work = self._ahead.pop(request.site, None) or self._begin(request)
        work.contribution.parts["update"] = update = self._payment.release(request, work, stored, work.train)
        Batch([work], Updates.of(update[None])).run(self._stages)
        return work

    def _answer_with_noise(
        self, requests: Sequence[SiteRequest], release: Callable[[SiteRequest], bytes]
    ) -> Iterator[SiteReply]:
        """Train a client batch whose sites add noise. Each site then pays, adds its noise and answers by itself."""
        self._ahead = {work.site: work for work in filter(None, map(self._begin_early, requests))}
        jobs = [work.job_with_state for work in self._ahead.values()]
        for work, outcome in zip(self._ahead.values(), self.session.backend.outcomes(jobs), strict=True):
            work.ahead = outcome
        try:
            yield from map(SiteReply, map(release, requests))
        finally:
            self._ahead = {}

    def _answer_batch(
        self, requests: Sequence[SiteRequest], release: Callable[[SiteRequest], bytes], summing: Summing | None
    ) -> Iterator[SiteReply]:
        """Train the sites of one client batch, take their updates through the stages, and yield their replies."""
        works = list(filter(None, map(self._begin_early, requests)))
        waiting = iter(requests)
        for batch in self._trained(works, summed=summing is not None):
            self._done = {work.site: work for work in batch.works}
            batch.run(self._stages)
            raws = {}
            while self._done:  # a site that could not begin answers in its turn among the others
                request = next(waiting)
                raws[request.site] = release(request)
                self._done.pop(request.site, None)
            replies = summing.add(batch, raws) if summing else map(SiteReply, raws.values())
            del batch, raws  # or a large update would be held while the next site trains
            yield from replies
        yield from map(SiteReply, map(release, waiting))

    def _begin_early(self, request: SiteRequest) -> SiteWork | None:
        """Set up a site's round before it answers, or return None if it can't train. Its answer will then say why."""
        with suppress(Exception):  # the site meets the error again in its own answer
            opened = SiteRequest(request.host, request.message)
            opened.admitted().masks.open(opened)
            if (work := self._begin(opened)).examples:
                _ = work.state, work.job_with_state  # these run the algorithm's code, whose errors are this site's
                return work
        return None

    def _trained(self, works: list[SiteWork], *, summed: bool) -> Iterator[Batch]:
        """Train the sites, and yield them in the groups that go through the stages together. `works` is emptied."""
        trained = self.session.backend.train([work.job_with_state for work in works])
        if not isinstance(trained, TrainedBatch):
            while works:
                yield self._trained_alone(works.pop(0), trained.pop(0), summed=summed)
            return
        size = self._sites_in_a_stage(len(works), summed=summed)
        for first in range(0, len(trained.records), size):
            rows = range(first, min(first + size, len(trained.records)))
            batch = Batch(works[:size], trained.updates.take(rows), summed=summed)
            del works[:size]
            batch.for_each(partial(_adopt, trained, first))
            yield batch

    def _trained_alone(self, work: SiteWork, train: Outcome, *, summed: bool) -> Batch:
        try:
            result = train()
            work.adopt(result)
        except Exception as error:
            work.error = error
            return Batch([work], Updates.of(work.weights[None]), summed=summed)  # no stage runs on it
        return Batch([work], Updates.of(result.delta[None]), summed=summed)

    def _sites_in_a_stage(self, count: int, *, summed: bool) -> int:
        """Return how many of `count` sites go through the stages at once: all, unless their updates must be built."""
        context = self.session.context
        algorithm = context.algorithm
        is_dense = self.session.components.uplink.is_dense
        if summed and is_dense and not (algorithm.updates_client or algorithm.reads_updates):
            return count
        return max(1, _STAGE_BYTES[context.device.type] // context.shared_bytes)

    def _begin(self, request: SiteRequest) -> SiteWork:
        """Set up a site's round from the global weights in the request and the state of its last accepted update."""
        number = request.instruction.round
        base = self.last_state(request)
        sent = self.session.receiver.with_parts(request.body, request.digest, base.reference, version=number - 1)
        work = SiteWork(self.session, request.site, number, sent, base)
        if self._summands:
            summands = in_turn(self._summands, number)
            work.sum_format, shared = summands.read_parameters(request.sum_parameters)
            work.round_map = summands.round_map(number, sent.weights, shared)
        return work

    def _save(self, request: SiteRequest, weights: Weights, state: SiteState, raw: bytes) -> None:
        """Store what the site needs in its next round and, if a retry must get the same bytes, the reply `raw`.

        The site builds on this state only if the server goes on to use the reply.
        """
        session = self.session
        if session.components.sends_patches:
            state.reference = weights.vector
        if self._payment.stores_replies:
            state.reply = raw
        if self._payment.stores_replies or session.components.sites_keep_state:
            session.store(request.site).save(request.instruction, state)
        algorithm = session.context.algorithm
        if algorithm.personalises and not algorithm.picks_scored_model and session.environment.has_operator:
            session.write_own_model(request.site, *state.own_model(weights))


def _adopt(trained: TrainedBatch, first: int, work: SiteWork, row: int) -> None:
    """Give a site its result from a client batch, or raise its error. `row` counts from the batch's job `first`."""
    work.adopt(trained.record(first + row))
