"""The query of `umbel adapt`: each site adapts the finished model to its own data, and reports the test scores."""

import json
import logging
from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic_core import to_json

from umbel.client.adaptation import Adaptation
from umbel.client.policy import least_sizes
from umbel.client.policy.refusal import Refusal, require_known
from umbel.client.records.adapted import Adapted
from umbel.client.request import SiteRequest
from umbel.client.session import SiteSession
from umbel.common.config.schema import AdaptConfig
from umbel.common.config.settings import parse
from umbel.common.model.layout import digest
from umbel.common.round import Answer, AnswerPart, Contribution, Declined, Fact, Member, Query, Question
from umbel.common.storage.migrations.experiments import adaptation_as_first_sent, upgrade_adaptation
from umbel.common.wire.binary import Reader, sized
from umbel.common.wire.frames import Action, Status
from umbel.queries.evaluate import voided_by_scores
from umbel.tasks.models import dump_model

if TYPE_CHECKING:
    from umbel.server.sites.downlink import WholeModel

logger = logging.getLogger(__name__)


class Adapt(Query):
    """Asks sites to adapt a model to their data. A site answers with each method's test score and its chosen method.

    Args:
        number: The round whose model is adapted.
        config: The methods to try, and their settings.
        model: Gives the question that carries the whole model to a site.
    """

    action = Action.ADAPT
    parts: ClassVar[Mapping[str, AnswerPart]] = {"chosen": AnswerPart(("adaptation",))}
    metrics = AnswerPart(("adaptation",))
    count_fact: ClassVar[Fact] = "scored_examples"
    in_order = False  # each answer is stored as it comes, so that a job that is cut short loses none

    def __init__(self, number: int, config: AdaptConfig, model: "WholeModel") -> None:
        self.round = number
        settings = sized(to_json(adaptation_as_first_sent(config.model_dump(mode="json", exclude={"deadline"}))))
        self._with_settings = cache(lambda body: settings + body)  # sites with the same model share one copy
        self.body = self._with_settings(model.body)
        self._model = model

    def question(self, site: Member) -> Question:
        question = self._model(site)
        return question._replace(body=self._with_settings(question.body))

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        session = request.session()
        site = request.site
        if (solver := session.components.solver) and not solver.has_gradients:
            raise Refusal(f"a model from {solver.title} has no gradients, so it can't adapt", code="no-gradients")
        nothing = Answer(Contribution([site]))
        if session.policy.strict:  # even the time that adapting takes depends on the data
            kept = Adapted(session.run.settings.state_path, session.plan.run, site)
            kept.put_off(request.instruction, bytes(request.body))
            logger.warning("%s was asked to adapt. To do so, stop the site and run `umbel site --adapt`.", site)
            return nothing
        data = session.client_data.data
        share = session.client_data.share(site)
        is_enough = partial(least_sizes.is_enough, session.context.task, data, least=session.policy.min_cell_size)
        if not (session.policy.allows("adaptation") and is_enough(share.validation) and is_enough(share.test)):
            # The server picks the holdout, so even a failure or an empty split could tell it of one provider.
            try:
                adapt_for_own_use(session, request)
            except Exception:
                logger.exception("%s failed to adapt.", site)
            return nothing
        if (result := session.learner.with_model(partial(_adapt, session, request))) is None:
            raise Declined(Status.NO_DATA)
        # The global model's score is also one of the site's own evaluation metrics, so it is rounded as those are.
        scores = {method: session.run.disclosure.blurred(score) for method, score in result["scores"].items()}
        contribution = Contribution([site], {"chosen": result["chosen"].encode()}, len(share.test), scores)
        return Answer(contribution, voids=voided_by_scores(session))


def adapt_for_own_use(session: SiteSession, request: SiteRequest) -> bool:
    """Adapt the request's model and keep the result at the site. Return False if the site has too little data."""
    if session.learner.with_model(partial(_adapt, session, request)) is None:
        logger.warning("%s is too small to split, and can't adapt.", request.site)
        return False
    return True


def _adapt(session: SiteSession, request: SiteRequest) -> dict[str, Any] | None:
    """Try each adaptation method, store the best model, and return the chosen method with all the scores.

    A repeated request gets the stored result. The result is None if one of the site's three splits is empty.
    """
    site = request.site
    settings = session.run.settings
    share = session.client_data.share(site)
    if not (len(share.train) and len(share.validation) and len(share.test)):
        return None
    kept = Adapted(settings.state_path, session.plan.run, site)
    key = digest([request.body])
    if (result := kept.result(key)) is None:
        reader = Reader(request.body)
        table = upgrade_adaptation(json.loads(bytes(reader.sized())))
        require_known(AdaptConfig, table, section="adapt")
        config = parse(AdaptConfig, table, section="adapt")
        model = reader.take(len(reader))
        weights = session.receiver.weights(model, request.digest, None, version=request.instruction.round)
        batch_size = session.plan.evaluation_batch_size
        study = Adaptation(session.trainer, session.context, session.client_data, site, config, batch_size=batch_size)
        chosen, best, scores = study.choose(weights, session.learner.last_state(request).site_only)
        session.trainer.load(best.weights, best.site_only)
        result = {"chosen": chosen, "scores": scores}
        kept.save(key, result, dump_model(session.context, best.weights), session.model_plan, settings)
    if session.environment.has_operator:
        logger.info("%s chose %s. Its model and scores are in %s.", site, result["chosen"], kept.folder)
    return result
