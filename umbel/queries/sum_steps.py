"""The queries that come before and after the masked input in a secure sum. None of them reads a site's data."""

from collections.abc import Callable, Mapping
from typing import ClassVar

from umbel.client.request import SiteRequest
from umbel.common.round import Answer, AnswerPart, Contribution, Member, Query, Question
from umbel.common.wire.frames import AMONG_ALL, NO_TOKEN, Action, Instruction
from umbel.privacy.secure_sum.participant import Participant


class SumStep(Query):
    """One protocol round of a secure sum, in which the server sends each site a message and gets one back.

    Args:
        masked: The query whose answers are being summed.
        body: Gives the server's message for a site's name.

    Attributes:
        step: The method of the site's `Participant` that answers.
    """

    parts: ClassVar[Mapping[str, AnswerPart]] = {"message": AnswerPart(("settings",))}
    step: ClassVar[Callable[[Participant, Instruction, bytes], bytes]]

    def __init__(self, masked: Query, body: Callable[[str], bytes]) -> None:
        self.round = masked.round
        self.failure_event = masked.failure_event
        self._among = AMONG_ALL if masked.summed == "all" else NO_TOKEN
        self._body = body

    def question(self, site: Member) -> Question:
        return Question(self._body(site.name), self._among)

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        among_all = request.instruction.model == AMONG_ALL
        with request.admitted().masks.participant(request.site, among_all=among_all) as participant:
            message = cls.step(participant, request.instruction, bytes(request.body))
        return Answer(Contribution([request.site], {"message": message}))


class ShareRoundKeys(SumStep):
    """Asks a site to draw its secrets for the sum, and to send its round keys with encrypted shares for its peers."""

    action = Action.ROUND_KEYS
    step = Participant.round_keys


class Agree(SumStep):
    """In secure aggregation, asks a site to sign the list of sites whose inputs arrived, so that all use one list."""

    action = Action.AGREE
    step = Participant.agree


class Unmask(SumStep):
    """Asks a site for its shares of its peers' secrets, with which the server takes the masks off the sum."""

    action = Action.UNMASK
    step = Participant.unmask
