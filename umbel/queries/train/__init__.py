"""The query of a round of training: sites train from the global weights, and answer with their updates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

from torch import Tensor

from umbel.client.payment import NoPayment
from umbel.client.records.store import SiteState
from umbel.client.request import SiteRequest
from umbel.client.session import SiteLearner, SiteSession
from umbel.client.site_work import SiteWork
from umbel.common.codecs import Codec, CodecContext
from umbel.common.errors import WireError
from umbel.common.model.buffers import buffer_changes
from umbel.common.model.layout import Weights
from umbel.common.round import Answer, AnswerPart, Contribution, Declined, Fact, Member, Query, Question, Stage
from umbel.common.wire.binary import Reader, all_finite
from umbel.common.wire.frames import STEPS, Action, Reply, Status
from umbel.privacy.adaptive import CLIP
from umbel.queries.train.summands import UpdateSummands

if TYPE_CHECKING:
    from umbel.server.sites.federation import Federation


class Train(Query):
    """Asks sites to train from the global weights, and decodes the updates that they send back.

    Args:
        federation: The run's sites.
        number: The round.
        reference: The weights that the sites train from, against which their updates are decoded.
        enclose: Adds the tensors that the algorithm broadcasts to the question, if the algorithm has any.
    """

    action = Action.TRAIN
    parts: ClassVar[Mapping[str, AnswerPart]] = {
        "lost_state": AnswerPart(("settings",), adds=True),  # whether the site trained without its algorithm's state
        "algorithm": AnswerPart(("update",), adds=True),  # the combination check refuses parts that lack noise
        "buffers": AnswerPart(("buffers",), adds=True),
        "update": AnswerPart(("update",), adds=True),
    }
    metrics = AnswerPart(("loss",), adds=True)
    metric_facts: ClassVar[Mapping[str, Fact]] = {STEPS: "examples", "cosine": "cosine", CLIP: "clip"}
    hidden_count = 1
    summed: ClassVar[Literal["cohort", "all"] | None] = "cohort"
    failure_event = "set aside"

    def __init__(
        self,
        federation: "Federation",
        number: int,
        reference: Weights,
        enclose: Callable[[Question], Question] | None = None,
    ) -> None:
        self._federation = federation
        self._components = federation.components
        self.round = number
        self.reference = reference
        self._enclose = enclose

    def question(self, site: Member) -> Question:
        model = self._federation.current_model(site)
        return self._enclose(model) if self._enclose else model

    def pay(self, tokens: Mapping[str, bytes]) -> None:
        self._federation.budget.charge_calls(tokens)

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        return request.session().learner.answer(request)

    def read(self, site: Member, reply: Reply) -> Contribution:
        channel = self._components.uplink
        context = channel.context(self.reference, number=self.round, site=site.name)
        # Changes are from the server's latest buffers. Under FedBuff, stale changes could make a variance negative.
        return self._decode(site, reply, channel.codec, context, self._federation.downlink.reference.buffers)

    def _decode(
        self, site: Member, reply: Reply, codec: Codec, message: CodecContext, buffers: Sequence[Tensor]
    ) -> Contribution:
        """Decode a site's untrusted reply into its update, its metrics and any extra tensors of the algorithm.

        The model's buffers, such as batch-norm statistics, are returned as changes from the global `buffers`.
        """
        if reply.examples < 1:
            raise WireError("it has zero weight")
        context = self._components.context
        reader = Reader(reply.payload, context.device)
        parts: dict[str, object] = {"lost_state": context.algorithm.algorithm.coupled_state and reader.unpack("?")[0]}
        parts["algorithm"] = context.algorithm.read_parts("uplink", reader, self.reference.vector)
        if context.sends_buffers and buffers:
            parts["buffers"] = changes = buffer_changes(context.layout.unpack_buffers(reader), buffers)
            if not all_finite(changes):
                raise WireError("its buffers are not finite")
        parts["update"] = codec.decode(reader.take(len(reader)), message)
        return Contribution([site.name], parts, reply.examples, dict(reply.metrics))


class SiteTraining(SiteLearner):
    """Runs a round at a site: charges any privacy cost, trains with any clipping and noise, and encodes the update.

    Args:
        session: The site's model and data.
        payment: Pays for each update, where the site adds the noise.
        stages: What is done to the update, in order, such as error feedback and compression.
        summands: The layout of the secure sum, if the run has one.
        in_batches: Whether a simulation may train several sites as one client batch.
    """

    def __init__(
        self,
        session: SiteSession,
        payment: NoPayment,
        stages: Sequence[Stage[SiteWork]],
        summands: UpdateSummands | None,
        *,
        in_batches: bool,
    ) -> None:
        super().__init__(session)
        self._payment = payment
        self._stages = stages
        self._summands = summands
        self.sites_at_once = session.backend.size if in_batches else 1
        self._batch: dict[str, SiteWork] = {}

    def answer(self, request: SiteRequest) -> Answer:
        payment = self._payment
        stored = payment.pay(request)
        if stored.reply:
            answer = Answer(Reply.decode(stored.reply))
        elif not self.session.has_data(request.site):
            raise Declined(Status.NO_DATA)
        else:
            work = self._batch.pop(request.site, None) or self._begin(request)
            contribution = Contribution([request.site], examples=work.examples)
            contribution.parts["update"] = payment.release(request, work, stored, work.train)
            for stage in self._stages:
                stage(contribution, work)
            answer = Answer(contribution, save=partial(self._save, request, work.sent.weights, work.next_state))
            if self._summands:
                answer.summands = partial(self._summands.of_site, work.sum_format, work.weight)
        return replace(answer, terms=self.terms(request.site), noised=payment.noised, voids=payment.voids)

    def terms(self, site: str) -> bytes:
        return self._payment.terms(site)

    def enlist(self, request: SiteRequest) -> None:
        if (work := self._begin(request)).examples:
            self._batch[request.site] = work

    @contextmanager
    def trained_together(self) -> Iterator[None]:
        try:
            jobs = [replace(work.job, state=work.state) for work in self._batch.values()]
            for site, outcome in zip(self._batch, self.session.backend.train(jobs), strict=True):
                self._batch[site].ahead = outcome
            jobs = outcome = None  # type: ignore[assignment]  # so that each site's part is freed once it has answered
            yield
        finally:
            self._batch = {}

    def _begin(self, request: SiteRequest) -> SiteWork:
        """Set up a site's round from the global weights in the request and the state of its last accepted update."""
        number = request.instruction.round
        base = self.last_state(request)
        sent = self.session.receiver.with_parts(request.body, request.digest, base.reference, version=number - 1)
        work = SiteWork(self.session, request.site, number, sent, base)
        if self._summands:
            work.sum_format, shared = self._summands.read_parameters(request.sum_parameters)
            work.round_map = self._summands.round_map(number, sent.weights, shared)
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
