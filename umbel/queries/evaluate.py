"""The queries that score a model on the sites' held-out examples. docs/metrics-reference.md has the method.

A site answers `Evaluate` with its own metrics and with the sums behind them, from which the server computes the metrics
of all the examples together. Under secure aggregation the gate withholds those sums, and the server asks for them again
with `ScoreSums`. `ScoreSpreads` gives the pooled metrics their intervals.
"""

import json
import math
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor

from umbel.client.policy import least_sizes
from umbel.client.request import SiteRequest
from umbel.client.session import SiteSession
from umbel.client.site_work import SiteWork
from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.common.model.layout import Weights
from umbel.common.round import Answer, AnswerPart, Contribution, Declined, Member, Query, Question, Summands, enclosure
from umbel.common.wire.binary import Reader, sized
from umbel.common.wire.details import Details
from umbel.common.wire.frames import Action, Reply, Status
from umbel.common.wire.tensors import alike, decode_outline, encode_outline, encode_tensors, read_tensors
from umbel.metrics import Scores, Sums, as_scores, intervals_of, patients_of, spread_shapes, spread_sums_of
from umbel.metrics.classification import OF_CONFUSION
from umbel.privacy.ledger import Void
from umbel.queries.threshold import take_threshold
from umbel.tasks.base import Data
from umbel.tasks.evaluation import evaluate, prefixed
from umbel.tasks.splits.partition import Indices

SPLITS = ("val", "test")  # a split names its metrics as in `test_loss`, and its sums as in `test/examples`
ScoredModel = Callable[[Member], Question]  # gives the question that carries the model to a site
_COUNTS = TypeAdapter(dict[str, Annotated[int, Field(ge=1, le=10**15)]])
_SUMS = AnswerPart(("evaluation", "scored_examples"), adds=True)


class ScoreDetails(Details):
    """What a site sends with its evaluation metrics to qualify them, under metric names such as `test_auroc`.

    Attributes:
        causes: Why each undefined metric is undefined.
        intervals: The 95% interval of each test metric, in a final evaluation.
        withheld: The metrics left out of the totals over all sites, because they would describe a few patients.
        least: The site's `policy.min_cell_size`, in a final evaluation. The server asks of no smaller subgroup.
    """

    least: int = Field(1, ge=1, le=10**9)
    causes: dict[str, Annotated[str, Field(max_length=200)]] = Field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = Field(default_factory=dict)
    withheld: list[Annotated[str, Field(max_length=200)]] = Field(default_factory=list)


class Scored(NamedTuple):
    """A model's evaluation on a site's validation or test split, with how much of it the site may send.

    Attributes:
        data: The data set that holds the split.
        indices: The split's examples in that data set.
        scores: The metrics and the totals that they are computed from, less any that would expose a few patients.
        told: The site's own metrics that `policy.min_cell_size` lets it send. A withheld metric is NaN.
        adds: Whether those totals may be added to the other sites', for the metrics over all sites.
    """

    data: Data
    indices: Indices
    scores: Scores
    told: Mapping[str, float]
    adds: bool

    def sums(self, split: str) -> Sums:
        """Return the totals that the metrics are computed from, keyed as "SPLIT/NAME", or {} if they are withheld."""
        return {f"{split}/{name}": total for name, total in self.scores.sums().items()} if self.adds else {}

    def causes(self) -> dict[str, str]:
        """Return why each of the site's own metrics that is NaN has no value."""
        if isinstance(self.told, Scores):
            return self.told.causes
        return {name: least_sizes.RARE_CLASS for name, value in self.told.items() if math.isnan(value)}


class Evaluate(Query):
    """Asks each site for a model's metrics on its held-out data, and for the totals that give metrics over all sites.

    Args:
        number: The round whose model is scored.
        model: Gives the question that carries that model to a site.
    """

    action = Action.EVALUATE
    parts: ClassVar[Mapping[str, AnswerPart]] = {
        "details": AnswerPart(("evaluation",), optional=True),
        "counts": _SUMS._replace(optional=True),
        "outline": AnswerPart(_SUMS.discloses, optional=True),
        "sums": _SUMS._replace(optional=True),
    }
    metrics = AnswerPart(("evaluation",))
    failure_event = "unscored"
    is_final: ClassVar[bool] = False

    def __init__(self, number: int, model: ScoredModel) -> None:
        self.round = number
        self._model = model

    def question(self, site: Member) -> Question:
        return self._model(site)

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        session = request.session()
        return session.learner.with_model(partial(cls._answer, session, request))

    def read(self, site: Member, reply: Reply) -> Contribution:
        contribution = super().read(site, reply)
        raw = contribution.parts
        outline = decode_outline(bytes(raw["outline"]))
        try:
            counts = _COUNTS.validate_json(bytes(raw["counts"]) or b"{}")
        except ValidationError:
            raise WireError("its counts can't be read") from None
        sums = read_tensors(Reader(raw["sums"]), outline) if raw["sums"] else {}
        details = ScoreDetails.decode(raw["details"])
        contribution.parts = {"details": details, "counts": counts, "outline": outline, "sums": sums}
        return contribution

    @classmethod
    def _answer(cls, session: SiteSession, request: SiteRequest) -> Answer:
        blurred = session.run.disclosure.blurred
        splits = _score(session, request, keeps_model=cls.is_final)
        metrics: dict[str, float] = {}
        details = ScoreDetails(least=session.policy.min_cell_size if cls.is_final else 1)
        counts = {}
        sums: Sums = {}
        for split, scored in splits.items():
            data, indices, scores, told, _ = scored
            sums |= scored.sums(split)
            details.withheld.extend(f"{split}_{name}" for name in scores.withheld())
            if not told:
                continue
            counts[split] = len(indices)
            pooled_only = _pooled_only(session, request.site, scored)
            own = {name: value for name, value in told.items() if name not in pooled_only}
            metrics |= {name: blurred(value) for name, value in prefixed(split, own).items()}
            details.causes.update({f"{split}_{name}": cause for name, cause in scored.causes().items() if name in own})
            if cls.is_final and split == "test":
                rescore = partial(evaluate_loaded, session, data)
                for name, (low, high) in intervals_of(told, rescore, data, indices).items():
                    if name in own:
                        details.intervals[f"test_{name}"] = blurred(low), blurred(high)
        if not (metrics or (sums and session.run.disclosure.allows("scored_examples"))):
            raise Declined(Failure.TOO_FEW_PATIENTS if splits and session.policy.min_cell_size > 1 else Status.NO_DATA)
        parts = {
            "details": details.encode(),
            "counts": json.dumps(counts, separators=(",", ":")).encode(),
            "outline": encode_outline(sums),
            "sums": sums,
        }
        return Answer(Contribution([request.site], parts, metrics=metrics), voids=voided_by_scores(session))


class Assess(Evaluate):
    """The evaluation of a finished model, for which each site also works out intervals of its own test metrics."""

    action = Action.ASSESS
    is_final = True


class ScoreSums(Query):
    """Collects by secure aggregation the totals, such as summed losses, that give evaluation metrics over all sites.

    Under secure aggregation the sites leave those totals out of their answers to `Evaluate`.

    Args:
        number: The round whose model is scored.
        model: Gives the message that carries that model to a site.
        outline: The names, shapes and types of the totals. A site adds zeros for any that it lacks.
        given: The bytes that are sent with the model. By default they are the encoded outline.
    """

    action = Action.SCORE_SUMS
    parts: ClassVar[Mapping[str, AnswerPart]] = {"sums": _SUMS}
    summed = "all"
    failure_event = "unscored"

    def __init__(self, number: int, model: ScoredModel, outline: Mapping[str, Tensor], given: bytes = b"") -> None:
        self.round = number
        self._model = model
        self._outline = outline
        self._enclose = enclosure(given or encode_outline(outline))

    def question(self, site: Member) -> Question:
        return self._enclose(self._model(site))

    def summands(self) -> Summands:
        return self._outline

    def read(self, site: Member, reply: Reply) -> Contribution:
        return Contribution([site.name], {"sums": read_tensors(Reader(reply.payload), self._outline)})

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        session = request.session()
        outline = decode_outline(request.open_envelope().parts)
        splits = session.learner.with_model(partial(_score, session, request))
        own = {name: total for split, scored in splits.items() for name, total in scored.sums(split).items()}
        return summed_answer(session, request, own, outline)


class ScoreSpreads(ScoreSums):
    """Asks how much the test metrics vary between patients, from which the server builds 95% intervals.

    The question carries the `pooled` sums of all the sites' test splits. Each site works out how far each of its
    patients moves each pooled metric, and answers with the sums of those influences and of their powers.
    """

    action = Action.SCORE_SPREADS

    def __init__(self, number: int, model: ScoredModel, pooled: Sums) -> None:
        super().__init__(number, model, spread_outline(pooled), encode_sums(pooled))

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        session = request.session()
        pooled = read_sums(Reader(request.open_envelope().parts))

        def spreads() -> Sums:
            test = scored_test(session, request)
            own = test.scores.sums()
            if not all(name in pooled and alike(total, pooled[name]) for name, total in own.items()):
                raise WireError("the pooled sums are not those of this task")
            # The spreads around a sum that this site withholds would give that sum away.
            shared = {name: pooled[name] for name in own}
            rescore = partial(evaluate_loaded, session, test.data)
            return spread_sums_of(test.scores, rescore, test.data, test.indices, shared)

        return summed_answer(session, request, session.learner.with_model(spreads), spread_outline(pooled))


def scored_test(session: SiteSession, request: SiteRequest) -> Scored:
    """Load the request's model and score the site's test split, or decline if no sums of that split may leave."""
    test = _score(session, request).get("test")
    if test is None or not test.adds:
        raise Declined(Failure.TOO_FEW_PATIENTS)
    return test


def voided_by_scores(session: SiteSession) -> str:
    """Return why sending evaluation metrics invalidates the site's total privacy epsilon, or "" if it doesn't.

    Metrics carry no noise. They depend on the training data if the site holds its test examples out of that data, or
    if it is scored with a model of its own.
    """
    personal = session.context.algorithm.personalises or not session.components.shares_model
    return Void.SCORES if (session.plan.clients.holdout or personal) and not session.policy.strict else ""


def encode_sums(sums: Sums) -> bytes:
    """Encode pooled sums with their names and shapes, to send them back to the sites."""
    return sized(encode_outline(sums)) + encode_tensors(sums)


def read_sums(reader: Reader) -> Sums:
    return read_tensors(reader, decode_outline(bytes(reader.sized())))


def spread_outline(pooled: Sums) -> dict[str, Tensor]:
    shapes = spread_shapes(pooled)
    return {name: torch.empty(shape, dtype=torch.float64, device="meta") for name, shape in shapes.items()}


def summed_answer(session: SiteSession, request: SiteRequest, own: Sums, outline: Mapping[str, Tensor]) -> Answer:
    """Build a site's input to the secure aggregation of evaluation metrics, from its `own` totals of them.

    All sites must send the same tensors, so it has those that the server lists in `outline`, zero if lacking.
    """
    sums = {name: own.get(name, torch.zeros_like(like, device="cpu")) for name, like in outline.items()}
    if not all(alike(sums[name], like) for name, like in outline.items()):
        raise WireError("the sums that it asks for are not those of this task")
    return Answer(Contribution([request.site], {"sums": sums}), voids=voided_by_scores(session))


def evaluate_loaded(session: SiteSession, data: Data, indices: Indices) -> Scores:
    return as_scores(evaluate(session.context, data, indices, batch_size=session.plan.evaluation_batch_size))


def _score(session: SiteSession, request: SiteRequest, *, keeps_model: bool = False) -> dict[str, Scored]:
    """Evaluate the server's model on the site's validation and test splits, leaving out an empty one.

    The follow-up request for the secure sum of the same metrics reuses the last result.
    """
    policy = session.policy
    if not policy.allows("evaluation"):
        raise Declined(Failure.SCORES_WITHHELD)
    instruction = request.instruction
    key = request.site, instruction.round, request.digest, instruction.accepted
    if session.last_evaluation[0] == key and request.query is ScoreSums:
        return session.last_evaluation[1]
    take_threshold(request, session.context.task)
    examples = _load_model(session, request, keeps_model)
    splits = {
        split: _score_split(session, data, indices) for split, (data, indices) in examples.items() if len(indices)
    }
    session.last_evaluation = key, splits
    return splits


def _score_split(session: SiteSession, data: Data, indices: Indices) -> Scored:
    """Evaluate the loaded model on one split, and withhold any result that would describe too few patients."""
    disclosure = session.run.disclosure
    task = session.context.task
    least = session.policy.min_cell_size
    exact = scores = evaluate_loaded(session, data, indices)
    without_small_cells = cache(partial(exact.without_small_cells, patients_of(data, indices)))
    adds = least_sizes.may_add(task, exact, data, indices, least=disclosure.least_in_sums)
    if adds and disclosure.allows("scored_examples"):
        if (safe := without_small_cells(disclosure.least_in_sums)) is None:
            return Scored(data, indices, exact, told={}, adds=False)
        scores = safe
    # The site's own metrics leave in the clear, so its least size holds for them even if their sums are masked.
    told = least_sizes.tellable(task, exact, data, indices, least=least)
    if told is exact:
        told = without_small_cells(least) or {}
    return Scored(data, indices, scores, told, adds)


def _pooled_only(session: SiteSession, site: str, scored: Scored) -> Collection[str]:
    """Return the metrics that the site sends only within a masked total, and not as its own.

    Even when it is rounded, a sensitivity with its interval fits only one pair of counts. The server could subtract
    each site's counts from the total, and so get those of a site that has withheld its own. One or two external sites
    form no total, so they do send these metrics.
    """
    plan = session.plan
    disclosure = session.run.disclosure
    has_sums = scored.adds and scored.scores.terms is not None and disclosure.allows("scored_examples")
    has_total = not plan.external or site in (plan.clients.sites or ())
    if disclosure.hides_counts and has_sums and has_total and "sensitivity" in scored.told:
        return OF_CONFUSION
    return ()


def _load_model(session: SiteSession, request: SiteRequest, keeps_model: bool) -> dict[str, tuple[Data, Indices]]:
    """Load the weights to evaluate into the site's model, and return the examples of each split to evaluate on.

    Those are the server's weights, with whatever the algorithm personalises. A site that demands provider- or
    example-level privacy uses the server's alone. `keeps_model` stores a model that the algorithm has picked.
    """
    site = request.site
    number = request.instruction.round
    algorithm = session.context.algorithm
    client_data = session.client_data
    base = session.learner.last_state(request)
    if algorithm.picks_scored_model:
        sent = session.receiver.with_parts(request.body, request.digest, base.reference, version=number)
        weights = sent.weights
        work = SiteWork(session, site, number, sent, base)
        own, site_only = base.own_model(weights)
        own = Weights(algorithm.scored_weights(work.state, work), own.buffers)
    else:
        weights = session.receiver.weights(request.body, request.digest, base.reference, version=number)
        own, site_only = base.own_model(weights)
    # A simulated site's own model follows from its stored state, unless the algorithm picks it with the site's data.
    if (algorithm.personalises and session.environment.has_operator) or (algorithm.picks_scored_model and keeps_model):
        session.write_own_model(site, own, site_only)
    if session.policy.strict:
        # The server could choose a holdout that singles out a provider, and a personal model was trained without noise.
        session.trainer.load(weights)
        return {"test": client_data.own_test()}
    session.trainer.load(own, site_only)
    return {"val": (client_data.data, client_data.share(site).validation), "test": client_data.test(site)}
