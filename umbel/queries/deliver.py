"""The query that sends each real site the run's last model, with its model card."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from umbel.client.records.adapted import write_model_folder
from umbel.client.records.pruning import model_folder
from umbel.client.records.store import storage_errors
from umbel.client.request import SiteRequest
from umbel.common.round import Answer, Contribution, Member, Query, Question
from umbel.common.storage.files import unused_path, write_atomic
from umbel.common.storage.run_status import CARD_NAME, read_json
from umbel.common.wire.binary import Bytes, Reader, sized
from umbel.common.wire.frames import Action
from umbel.privacy.secure_sum.record import erase_unfinished_attempts
from umbel.queries.threshold import with_delivered_threshold, with_threshold
from umbel.tasks.base import Task

logger = logging.getLogger(__name__)

_DELIVERY_NAME = "delivery.json"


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
        card = bytes(body.sized())
        model = body.take(len(body))
        folder = model_folder(settings.state_path, plan.run)
        with storage_errors():
            erase_unfinished_attempts(settings.state_path / "runs" / plan.run)
            _keep_later_model(folder, request.instruction.round, model)
            write_atomic(folder / CARD_NAME, card)
            write_model_folder(folder, [model], plan, settings)
            write_atomic(folder / _DELIVERY_NAME, json.dumps({"round": request.instruction.round}).encode())
        logger.info("Run %s has ended. Its model and card are in %s.", plan.run, folder)
        return Answer(Contribution([request.site]))


def _keep_later_model(folder: Path, number: int, model: Bytes) -> None:
    """Move the run's stored model aside if it is no earlier than round `number`'s `model`, and differs from it.

    A coordinator that was restored from a backup can end a run a second time, and the site may have the only copy of
    the first ending's model.
    """
    stored = folder / "model.safetensors"
    if (
        stored.exists()
        and read_json(folder / _DELIVERY_NAME).get("round", 0) >= number
        and stored.read_bytes() != model
    ):
        kept = folder.rename(unused_path(folder.with_name(f"{folder.name}-replaced")))
        logger.warning("The run has ended a second time. Its first model is kept in %s.", kept)
