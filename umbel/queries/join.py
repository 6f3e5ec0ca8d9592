"""The queries by which a site enters a run. The server's end of joining is the `Roster`, which keeps asking."""

import logging
from collections.abc import Mapping
from typing import ClassVar

from umbel.client.request import AdmittedRun, SiteRequest
from umbel.common.round import Answer, AnswerPart, Contribution, Member, Query
from umbel.common.version import VERSION
from umbel.common.wire.details import Demands, Greeting, Introduction
from umbel.common.wire.frames import Action, Reply, printable

logger = logging.getLogger(__name__)


def introduction_of(
    request: SiteRequest, run: AdmittedRun, *, faulty: bool = False, lora_rank: int | None = None
) -> Introduction:
    """Return what a site tells the server on joining a run: its version, public keys and policy choices."""
    policy = run.settings.policy
    return Introduction(
        **run.masks.introduction(request.site),
        version=VERSION if request.host.environment.has_operator else "",
        faulty=faulty,
        lora_rank=lora_rank,
        hides_count=not policy.allows("examples"),
        keeps_own_model=not policy.share_own_model,
    )


class Poll(Query):
    """Asks a site whether its policy demands secure aggregation, so that the server can plan the run to suit."""

    action = Action.POLL
    parts: ClassVar[Mapping[str, AnswerPart]] = {"demands": AnswerPart(("settings",))}

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        demands = Demands(secure_sum=request.host.settings.policy.secure_aggregation)
        return Answer(Contribution([request.site], {"demands": demands.encode()}))

    def read(self, site: Member, reply: Reply) -> Contribution:
        return Contribution([site.name], {"demands": Demands.decode(reply.payload)})


class Join(Query):
    """Sends a site the run's settings. If it accepts, it loads its model and data, and replies with model hashes."""

    action = Action.JOIN
    parts: ClassVar[Mapping[str, AnswerPart]] = {"greeting": AnswerPart(("settings",))}
    hidden_count = 1

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        site = request.site
        run = request.host.admit_sent_plan(request)
        session = request.session()
        context = session.context
        rank = session.lora_rank(site)
        introduction = introduction_of(request, run, faulty=site in session.client_data.faulty, lora_rank=rank)
        if not run.plan.external and (objection := session.learner.objection(site)):
            introduction = introduction.model_copy(update={"declines": objection.name})
        greeting = Greeting(
            name=site,
            fingerprint=context.fingerprint_at(rank).hex(),
            initial=context.initial_digest.hex(),
            code=session.components.code_digest.hex(),
            has_data=session.has_data(site),
            introduction=introduction,
        )
        examples = session.client_data.told_count(site)  # for selection rules, and algorithms like SCAFFOLD
        request.host.keep_sent_plan(request)
        contribution = Contribution([site], {"greeting": greeting.encode()}, examples)
        return Answer(contribution, terms=session.learner.terms(site))


class Notice(Query):
    """Tells a site's operator why the coordinator has turned the site away."""

    action = Action.NOTICE

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        reason = printable(bytes(request.body).decode(errors="replace"))
        logger.warning("The coordinator turned %s away: %s", request.site, reason, extra={"code": "turned-away"})
        return Answer(Contribution([request.site]))
