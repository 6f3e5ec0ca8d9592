"""The query that compares two models on the same test patients of each site.

The second model may come from another run, with other inputs or another architecture. The question then carries that
run's plan, which the site holds against its policy and its operator's approvals as it would in that run.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from umbel.client.data import ClientData
from umbel.client.policy import least_sizes
from umbel.client.records.run_record import RunRecord
from umbel.client.request import SiteRequest
from umbel.client.session import SiteSession
from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.common.model.layout import Weights, digest
from umbel.common.round import Answer, Declined
from umbel.common.wire.binary import Reader, sized
from umbel.common.wire.details import Details
from umbel.common.wire.frames import Action, Form, unseal
from umbel.common.wire.tensors import alike, decode_outline, encode_outline
from umbel.metrics import Scores, Sums, as_scores, patients_of
from umbel.metrics.classification import OF_DECISIONS, Predictions
from umbel.metrics.differences import Pair, paired_outline, paired_spreads
from umbel.metrics.small_cells import CellRule
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.queries.evaluate import (
    Scored,
    ScoredModel,
    ScoreSums,
    encode_sums,
    evaluate_loaded,
    read_sums,
    scored_test,
    summed_answer,
)
from umbel.queries.subgroups import WITHHELD, by_level
from umbel.queries.threshold import Threshold
from umbel.tasks.context import ModelContext
from umbel.tasks.evaluation import are_same_examples, evaluate
from umbel.tasks.scored import ScoredTask
from umbel.tasks.splits.partition import Indices


class Rival(NamedTuple):
    """The second model, as the sites are sent it.

    Attributes:
        plan: The plan of the run that it belongs to.
        model: Its weights, as `whole_model` encodes them.
        threshold: The decision threshold that was picked for it, if any.
    """

    plan: bytes
    model: bytes
    threshold: float | None


class _Asked(Details):
    threshold: Threshold | None = None
    spreads: bool = False


class PairedScores(ScoreSums):
    """Collects both models' sums or, given their `pooled` totals, the sums behind the intervals of the differences.

    Args:
        number: The round whose model is the first.
        model: Gives the message that carries the first model to a site.
        rival: The second model.
        like: Tensors like the sums of one evaluation.
        pooled: The totals of an earlier answer.
    """

    action = Action.PAIRED_SCORES
    needs_every_site = True

    def __init__(self, number: int, model: ScoredModel, rival: Rival, like: Sums, pooled: Pair | None = None) -> None:
        asked = _Asked(threshold=rival.threshold, spreads=pooled is not None)
        given = b"".join(map(sized, (asked.encode(), rival.plan, rival.model)))
        if pooled is None:
            super().__init__(number, model, _sums_outline(like), given + encode_outline(like))
        else:
            super().__init__(number, model, paired_outline(pooled), given + b"".join(map(encode_sums, pooled)))

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        session = request.session()
        reader = Reader(request.open_envelope().parts)
        asked = _Asked.decode(reader.sized())
        rival = Rival(bytes(reader.sized()), bytes(reader.sized()), asked.threshold)
        if asked.spreads:
            pooled = read_sums(reader), read_sums(reader)
            outline = paired_outline(pooled)
            own = session.learner.with_model(lambda: _Pair(session, request, rival).spreads(pooled))
        else:
            like = decode_outline(bytes(reader.take(len(reader))))
            outline = _sums_outline(like)
            own = session.learner.with_model(lambda: _Pair(session, request, rival).sums(list(like)))
        return summed_answer(session, request, own, outline)


def _sums_outline(like: Mapping[str, Tensor]) -> Sums:
    return by_level({0: like, 1: like}) | {WITHHELD: torch.zeros(len(like), dtype=torch.int64)}


class _Pair:
    """A site's evaluations of two models on its test examples, less all that its least size keeps back."""

    def __init__(self, session: SiteSession, request: SiteRequest, rival: Rival) -> None:
        test: Scored = scored_test(session, request)
        context, client_data = _open(session, request, rival)
        data, indices = client_data.test(request.site)
        if not are_same_examples(test.data, test.indices, data, indices):
            raise Declined(Failure.OTHER_TEST_PATIENTS)

        def of_rival(part: Indices) -> Scores:
            own = indices[test.indices.searchsorted(part)]
            return as_scores(evaluate(context, data, own, batch_size=session.plan.evaluation_batch_size))

        self._indices = test.indices
        self._patients = patients_of(test.data, test.indices)
        self._evaluate = partial(evaluate_loaded, session, test.data), of_rival
        least = session.run.disclosure.least_in_sums
        scores = of_rival(test.indices)
        if least_sizes.tellable(context.task, scores, data, indices, least=least) is not scores or not (
            second := scores.without_small_cells(self._patients, least)
        ):
            raise Declined(Failure.TOO_FEW_PATIENTS)
        self._scores = test.scores, second
        self._names = test.scores.sums().keys() & second.sums().keys()
        # The two models' counts and the spreads of their difference would give the number of patients they part on.
        one, other = test.scores.terms, second.terms
        if (
            isinstance(one, Predictions)
            and isinstance(other, Predictions)
            and one.few_decisions_differ(other, CellRule(self._patients, least))
        ):
            self._names -= {"classification/f1", *(f"mean/{name}" for name in OF_DECISIONS)}

    def sums(self, names: list[str]) -> Sums:
        own = by_level({place: self._shared(scores.sums()) for place, scores in enumerate(self._scores)})
        return own | {WITHHELD: torch.tensor([name not in self._names for name in names]).long()}

    def spreads(self, pooled: Pair) -> Sums:
        shared = self._shared(pooled[0]), self._shared(pooled[1])
        for sums, scores in zip(shared, self._scores, strict=True):
            own = scores.sums()
            if not all(alike(total, own[name]) for name, total in sums.items()):
                raise WireError("the pooled sums are not those of this task")
        return paired_spreads(self._scores, self._evaluate, shared, self._indices, self._patients)

    def _shared(self, sums: Sums) -> Sums:
        return {name: total for name, total in sums.items() if name in self._names}


def _open(session: SiteSession, request: SiteRequest, rival: Rival) -> tuple[ModelContext, ClientData]:
    """Admit the second model's plan, build that model with its weights, and read the site's data as that plan says."""
    instruction = replace(request.instruction, plan=digest([rival.plan]))
    other = SiteRequest(request.host, request.message._replace(instruction=instruction.encode()))
    plan, settings, *_ = request.host.admit(other, rival.plan)
    if sum_mode(plan).hides_each_site and not sum_mode(session.plan).hides_each_site:
        raise WireError("the second model's study has the secure sum, and this one doesn't")
    context = ModelContext(plan, session.context.device, task_keys=settings.task)
    form, reader = unseal(rival.model, Form)
    if form is not Form.WHOLE:
        raise WireError(f"it holds a {form.name.lower()} where a model belongs")
    buffers = context.layout.unpack_buffers(reader)
    context.layout.write(context.model, Weights(context.layout.unpack_vector(reader), buffers).to(context.device))
    reader.finish()
    if isinstance(context.task, ScoredTask):
        context.task.use_picked_threshold(rival.threshold)
    secret = RunRecord.open(settings, plan).secret
    return context, ClientData(context, plan, pooled=settings.pooled, secret=secret, saved=settings.partition_path)
