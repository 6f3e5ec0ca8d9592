"""The queries that score a model within the subgroups of one column, such as women and men.

The coordinator has the sums of all the test examples, and can subtract the subgroups' from them. So whatever is not
sent, the rest, must be large enough too. Who decides that depends on the secure sum:

- In the clear each site keeps back its own small subgroups, and says which.
- Under masks every site must add all that is asked, since the difference would otherwise be one site's own sums. So the
  server first learns the subgroups' total sizes, and asks only of those that are large enough.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from umbel.client.policy import least_sizes
from umbel.client.request import SiteRequest
from umbel.client.session import SiteSession
from umbel.common.errors import WireError
from umbel.common.round import Answer
from umbel.common.wire.binary import Reader, sized
from umbel.common.wire.details import Details
from umbel.common.wire.frames import Action
from umbel.common.wire.tensors import alike, decode_outline, encode_outline
from umbel.metrics import Scores, Sums, patients_of, spread_sums_of
from umbel.queries.evaluate import (
    Scored,
    ScoredModel,
    ScoreSums,
    encode_sums,
    evaluate_loaded,
    read_sums,
    scored_test,
    spread_outline,
    summed_answer,
)
from umbel.tasks.scored import ScoredTask, codes_of, levels_of
from umbel.tasks.splits.partition import Indices

LEFT_OUT = "left out"  # for each level that is asked, 1 if the site keeps its examples back
WITHHELD = "withheld"  # for each sum in the outline, 1 if the site keeps it back in all the levels
SIZES = "sizes"


class Asked(Details):
    """Which subgroups the server asks of.

    Attributes:
        column: One of `task.subgroups`.
        levels: Places among that column's levels.
        second_step: For sizes, whether the patients are counted by outcome. For scores, whether the spreads are wanted.
    """

    column: str
    levels: list[Annotated[int, Field(ge=0)]]
    second_step: bool = False


def by_level(parts: Mapping[int, Mapping[str, Tensor]]) -> Sums:
    """Return the sums of several levels under one set of names."""
    return {f"{level}/{name}": total for level, sums in parts.items() for name, total in sums.items()}


def of_level(sums: Mapping[str, Tensor], level: int) -> Sums:
    """Return one level's part of what `by_level` has put together."""
    return {name.partition("/")[2]: total for name, total in sums.items() if name.startswith(f"{level}/")}


def without_small_rest(
    sizes: Mapping[int, int], safe: Sequence[int], is_safe: Callable[[list[int]], bool]
) -> list[int]:
    """Return the levels that may be told: the `safe` ones, less the smallest of them until all the others are safe too.

    `is_safe` is given the levels that would not be told, and says whether they are large enough together.
    """
    told = sorted(safe, key=sizes.__getitem__)
    while any(map(sizes.get, told)) and not is_safe([level for level in sizes if level not in told]):
        told.remove(next(level for level in told if sizes[level]))
    return sorted(told)


class SubgroupSizes(ScoreSums):
    """Counts the test patients of each subgroup under masks, and in a second step those with and without the event.

    The answer has a row for each level that is asked, and a last one for all the other levels together.
    """

    action = Action.SUBGROUP_SIZES
    needs_every_site = True

    def __init__(self, number: int, model: ScoredModel, asked: Asked) -> None:
        super().__init__(number, model, self._outline_for(asked), asked.encode())

    @staticmethod
    def _outline_for(asked: Asked) -> Sums:
        return {SIZES: torch.zeros(len(asked.levels) + 1, 2 if asked.second_step else 1, dtype=torch.int64)}

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        session = request.session()
        asked = _checked(session, Asked.decode(request.open_envelope().parts))
        task = session.context.task
        if session.run.disclosure.least_in_sums > 1 or (asked.second_step and not _has_events(task)):
            raise WireError("it asks for counts that leave only in a secure sum, or that this task doesn't have")
        test = session.learner.with_model(partial(scored_test, session, request))
        codes = codes_of(session.context, test.data, asked.column)[test.indices]
        patients = patients_of(test.data, test.indices)
        sides = [test.scores.outcomes == each for each in (0, 1)] if asked.second_step else [True]
        groups = [*(codes == level for level in asked.levels), ~np.isin(codes, asked.levels)]
        sizes = [[least_sizes.count(patients[group & side]) for side in sides] for group in groups]
        answer = summed_answer(session, request, {SIZES: torch.tensor(sizes)}, cls._outline_for(asked))
        return replace(answer, legend=asked.model_dump())


class SubgroupScores(ScoreSums):
    """Collects the sums behind each subgroup's metrics, and in a second step those behind their intervals.

    Args:
        number: The round whose model is scored.
        model: Gives the message that carries that model to a site.
        asked: The subgroups.
        sums: For the first step, tensors like the sums of one evaluation. For the second, the totals `by_level`.
    """

    action = Action.SUBGROUP_SCORES
    needs_every_site = True

    def __init__(self, number: int, model: ScoredModel, asked: Asked, sums: Sums) -> None:
        if asked.second_step:
            given = b"".join(encode_sums(of_level(sums, level)) for level in asked.levels)
            outline = by_level({level: spread_outline(of_level(sums, level)) for level in asked.levels})
        else:
            given = encode_outline(sums)
            outline = _sums_outline(asked, sums)
        super().__init__(number, model, outline, sized(asked.encode()) + given)

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        session = request.session()
        reader = Reader(request.open_envelope().parts)
        asked = _checked(session, Asked.decode(reader.sized()))
        if asked.second_step:
            pooled = {level: read_sums(reader) for level in asked.levels}
            outline = by_level({level: spread_outline(sums) for level, sums in pooled.items()})
            own = session.learner.with_model(lambda: _Subgroups(session, request, asked).spreads(pooled))
        else:
            like = decode_outline(bytes(reader.take(len(reader))))
            outline = _sums_outline(asked, like)
            own = session.learner.with_model(lambda: _Subgroups(session, request, asked).sums(list(like)))
        return replace(summed_answer(session, request, own, outline), legend=asked.model_dump())


def _sums_outline(asked: Asked, like: Mapping[str, Tensor]) -> Sums:
    flags = {LEFT_OUT: len(asked.levels), WITHHELD: len(like)}
    outline = by_level(dict.fromkeys(asked.levels, like))
    return outline | {name: torch.zeros(count, dtype=torch.int64) for name, count in flags.items()}


def _has_events(task: object) -> bool:
    return isinstance(task, ScoredTask) and task.has_events


def _checked(session: SiteSession, asked: Asked) -> Asked:
    """Return the server's choice of subgroups, unless it names one that the approved plan doesn't have."""
    count = len(levels_of(session.context.task).get(asked.column, ()))
    if not asked.levels or max(asked.levels) >= count or len(set(asked.levels)) < len(asked.levels):
        raise WireError("it asks of a subgroup that the plan doesn't have")
    return asked


class _Subgroups:
    """A site's evaluations of one column's subgroups, less all that its least size keeps back.

    What is kept back follows from the site's data alone, and not from which levels are asked. So several questions
    about one model and column tell no more than one.
    """

    def __init__(self, session: SiteSession, request: SiteRequest, asked: Asked) -> None:
        self._session = session
        self._levels = asked.levels
        self._test: Scored = scored_test(session, request)
        self._evaluate = partial(evaluate_loaded, session, self._test.data)
        self._codes = codes_of(session.context, self._test.data, asked.column)[self._test.indices]
        sizes = {int(level): int(count) for level, count in enumerate(np.bincount(self._codes)) if count}
        scores = {level: self._safe_scores([level]) for level in sizes}
        safe = [level for level, each in scores.items() if each is not None]
        told = without_small_rest(sizes, safe, lambda rest: not rest or self._safe_scores(rest) is not None)
        self._told = {level: each for level, each in scores.items() if each is not None and level in told}
        self._kept = [level for level in sizes if level not in told]
        # A sum that one part withholds would follow from the whole and the other parts, so all of them withhold it.
        parts = [self._test.scores, *self._told.values()]
        if self._kept and told and (rest := self._safe_scores(self._kept)) is not None:
            parts.append(rest)
        self._withheld = {name for part in parts if part.terms for each in part.terms.withheld for name in each.sums}

    def sums(self, names: list[str]) -> Sums:
        own = by_level({level: self._sums_of(scores) for level, scores in self._told.items()})
        own[LEFT_OUT] = torch.tensor([level in self._kept for level in self._levels]).long()
        own[WITHHELD] = torch.tensor([name in self._withheld for name in names]).long()
        return own

    def spreads(self, pooled: Mapping[int, Sums]) -> Sums:
        found = {}
        for level in pooled.keys() & self._told.keys():
            own = self._sums_of(self._told[level])
            shared = {name: total for name, total in pooled[level].items() if name in own}
            if not all(alike(total, own[name]) for name, total in shared.items()):
                raise WireError("the pooled sums are not those of this task")
            found[level] = spread_sums_of(
                self._told[level], self._evaluate, self._test.data, self._rows([level]), shared
            )
        return by_level(found)

    def _sums_of(self, scores: Scores) -> Sums:
        return {name: total for name, total in scores.sums().items() if name not in self._withheld}

    def _rows(self, levels: list[int]) -> Indices:
        return self._test.indices[np.isin(self._codes, levels)]

    def _safe_scores(self, levels: list[int]) -> Scores | None:
        """Evaluate the examples of these levels together, or return None if none of their sums may leave the site."""
        data = self._test.data
        least = self._session.run.disclosure.least_in_sums
        scores = self._evaluate(rows := self._rows(levels))
        if least_sizes.tellable(self._session.context.task, scores, data, rows, least=least) is not scores:
            return None
        return scores.without_small_cells(patients_of(data, rows), least)
