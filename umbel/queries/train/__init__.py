"""The query of a round of training: sites train from the global weights, and answer with their updates."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from torch import Tensor

from umbel.client.request import SiteRequest
from umbel.common.codecs import Codec, CodecContext
from umbel.common.errors import WireError
from umbel.common.model.buffers import buffer_changes
from umbel.common.model.layout import Weights
from umbel.common.round import Answer, AnswerPart, Contribution, Fact, Member, Query, Question
from umbel.common.wire.binary import Reader, all_finite
from umbel.common.wire.frames import STEPS, Action, Reply
from umbel.privacy.adaptive import CLIP
from umbel.queries.train.portions import narrowed
from umbel.tasks.context import ModelContext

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
        portion = self._components.context.portion(self.round, site.introduction.lora_rank)
        context = narrowed(channel.context(self.reference, number=self.round, site=site.name), portion)
        # Changes are from the server's latest buffers. Under FedBuff, stale changes could make a variance negative.
        contribution = self._decode(site, reply, channel.codec, context, self._federation.downlink.reference.buffers)
        if "update" in contribution.parts:
            contribution.parts["update"] = portion.put(contribution.parts["update"])
        return contribution

    def _decode(
        self, site: Member, reply: Reply, codec: Codec, message: CodecContext, buffers: Sequence[Tensor]
    ) -> Contribution:
        """Decode a site's untrusted reply into its update, its metrics and any extra tensors of the algorithm.

        The model's buffers, such as batch-norm statistics, are returned as changes from the global `buffers`.
        """
        context = self._components.context
        reader = Reader(reply.payload, context.device)
        parts = read_beside_update(context, reply, reader, self.reference.vector, buffers)
        if reply.summed:
            parts["summed"] = reply.summed
        else:
            parts["update"] = codec.decode(reader.take(len(reader)), message)
        return Contribution([site.name], parts, reply.examples, dict(reply.metrics))


def read_beside_update(
    context: ModelContext, reply: Reply, reader: Reader, like: Tensor, buffers: Sequence[Tensor]
) -> dict[str, object]:
    """Read the parts of a site's untrusted reply that come before its update, or raise `WireError`.

    `like` is a vector of the weights, and `buffers` are the global ones, from which the site's changes are taken.
    """
    if reply.examples < 1:
        raise WireError("it has zero weight")
    parts: dict[str, object] = {"lost_state": context.algorithm.algorithm.coupled_state and reader.unpack("?")[0]}
    parts["algorithm"] = context.algorithm.read_parts("uplink", reader, like)
    if context.sends_buffers and buffers:
        parts["buffers"] = changes = buffer_changes(context.layout.unpack_buffers(reader), buffers)
        if not all_finite(changes):
            raise WireError("its buffers are not finite")
    return parts
