"""The query by which a selection rule learns how badly the global model fits some sites."""

from collections.abc import Callable

from umbel.client.receiver import Received
from umbel.client.request import SiteRequest
from umbel.client.site_work import SiteWork
from umbel.common.failures import Failure
from umbel.common.round import Answer, AnswerPart, Contribution, Declined, Member, Query, Question
from umbel.common.wire.frames import Action
from umbel.privacy.ledger import Void

_LOSS = AnswerPart(("loss",), adds=True)  # a part that adds never leaves unmasked under secure aggregation


class TrainingLoss(Query):
    """Asks sites for the global model's mean loss on their training examples.

    Args:
        number: The round that is about to start from that model.
        model: Gives the question that carries the model to a site.
    """

    action = Action.LOSS
    metrics = _LOSS
    failure_event = "unscored"

    def __init__(self, number: int, model: Callable[[Member], Question]) -> None:
        self.round = number
        self._model = model

    def question(self, site: Member) -> Question:
        return self._model(site)

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        session = request.session()
        if not session.run.disclosure.passes(_LOSS, within_sum=False):
            raise Declined(Failure.SCORES_WITHHELD)
        number = request.instruction.round
        base = session.learner.last_state(request)
        weights = session.receiver.weights(request.body, request.digest, base.reference, version=number - 1)
        if not session.components.shares_model:
            weights, _ = base.own_model(weights)
        work = SiteWork(session, request.site, number, Received(weights), base)
        loss = session.learner.with_model(work.loss)
        return Answer(Contribution([request.site], metrics={"loss": loss}), voids=Void.SCORES)
