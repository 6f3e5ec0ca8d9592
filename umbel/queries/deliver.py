"""The query that sends each real site the run's last model, with its model card."""

import logging
from collections.abc import Callable

from umbel.client.records.adapted import write_model_folder
from umbel.client.records.pruning import model_folder
from umbel.client.records.store import storage_errors
from umbel.client.request import SiteRequest
from umbel.common.round import Answer, Contribution, Member, Query, Question
from umbel.common.storage.files import write_atomic
from umbel.common.storage.run_status import CARD_NAME
from umbel.common.wire.binary import Reader, sized
from umbel.common.wire.frames import Action
from umbel.privacy.secure_sum.record import erase_unfinished_attempts
from umbel.queries.threshold import with_delivered_threshold, with_threshold
from umbel.tasks.base import Task

logger = logging.getLogger(__name__)


class Deliver(Query):
    """Sends sites a finished model to store. A site reads no data for this, so its empty answer reveals nothing.

    Args:
        number: The round that the model comes from.
        model: The bytes of the model's file.
        card_for: Returns the model card for the named site, which leaves out the other sites' own results.
        task: The run's task, which holds any decision threshold that was picked for the model.
    """

    action = Action.DELIVER
    failure_event = "undelivered"

    def __init__(self, number: int, model: bytes, card_for: Callable[[str], str], task: Task) -> None:
        self.round = number
        self._question = with_threshold(task, lambda site: Question(sized(card_for(site.name).encode()) + model))

    def question(self, site: Member) -> Question:
        return self._question(site)

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        plan, settings, *_ = request.admitted()
        plan = with_delivered_threshold(request, plan)
        body = Reader(request.body)
        folder = model_folder(settings.state_path, plan.run)
        with storage_errors():
            erase_unfinished_attempts(settings.state_path / "runs" / plan.run)
            write_atomic(folder / CARD_NAME, bytes(body.sized()))
            write_model_folder(folder, [body.take(len(body))], plan, settings)
        logger.info("Run %s has ended. Its model and card are in %s.", plan.run, folder)
        return Answer(Contribution([request.site]))
