"""The server's side of scoring a model by subgroup at the sites. queries/subgroups.py says what is kept back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from umbel.common.round import Contribution, Member, Query, Total
from umbel.metrics import Scores, Sums, example_count, pooled_intervals, pooled_metrics
from umbel.metrics.performance import Subgroup, metrics_of
from umbel.queries.evaluate import ScoredModel
from umbel.queries.subgroups import (
    LEFT_OUT,
    SIZES,
    WITHHELD,
    Asked,
    SubgroupScores,
    SubgroupSizes,
    by_level,
    of_level,
    without_small_rest,
)
from umbel.queries.threshold import with_threshold
from umbel.server.sites import scores as site_scores
from umbel.server.sites.federation import Federation
from umbel.server.sites.scores import SiteScores
from umbel.tasks.scored import ScoredTask

_TOO_SMALL = (
    "it has too few patients, or of one outcome, for the sites' policy.min_cell_size, or it would give away such a "
    "subgroup by subtraction"
)


class _Unanswered(Exception):
    """Raised when a site that is in the overall results gives no answer about the subgroups."""


class _Flagged(Total):
    """Adds up the sites' answers, and notes for each place of `LEFT_OUT` the sites that have set it."""

    def __init__(self) -> None:
        super().__init__()
        self.left_out: dict[int, list[str]] = {}

    def add(self, contribution: Contribution) -> None:
        super().add(contribution)
        for part in contribution.parts.values():
            if LEFT_OUT not in part:
                continue
            for place in part[LEFT_OUT].nonzero().view(-1).tolist():
                sites = contribution.sites if len(contribution.sites) == 1 else ["a site in the secure sum"]
                self.left_out.setdefault(place, []).extend(sites)


def without_withheld(sums: Sums, names: Iterable[str], totals: Sums) -> Sums:
    """Return the `sums` less those that some site has flagged in `totals`. The flags are in the order of `names`."""
    withheld = {name for name, count in zip(names, totals[WITHHELD].tolist(), strict=True) if count}
    return {name: total for name, total in sums.items() if name not in withheld}


def subgroups_at_sites(
    federation: Federation, number: int, model: ScoredModel, members: Sequence[Member], overall: SiteScores
) -> list[Subgroup]:
    """Return the results of the task's subgroups, over the `members` whose sums are in the `overall` results."""
    task = federation.components.context.task
    if not isinstance(task, ScoredTask):
        return []
    asking = _Asking(federation, task, number, with_threshold(task, model), members, overall)
    found = []
    for column, levels in task.subgroup_levels().items():
        subgroups = [Subgroup(column=column, level=level, note=_TOO_SMALL) for level in levels]
        try:
            asking.fill_in(subgroups)
        except _Unanswered as error:
            subgroups = [Subgroup(column=column, level=level, note=str(error)) for level in levels if level is not None]
        found += [each for each in subgroups if each.n != 0 or each.left_out]
    return found


@dataclass(frozen=True)
class _Asking:
    """Puts the questions about subgroups to the sites, for one model."""

    federation: Federation
    task: ScoredTask
    number: int
    model: ScoredModel
    members: Sequence[Member]
    overall: SiteScores

    def fill_in(self, subgroups: list[Subgroup]) -> None:
        """Give each of one column's subgroups its results, unless it is too small."""
        column = subgroups[0].column
        if not (levels := self._large_enough(column, len(subgroups))):
            return
        like = self.overall.sums("test")
        total = self._ask(SubgroupScores(self.number, self.model, Asked(column=column, levels=levels), like))
        sums = {level: without_withheld(of_level(total.tensors, level), like, total.tensors) for level in levels}
        for place, level in enumerate(levels):
            subgroups[level].left_out = total.left_out.get(place, [])
            if not subgroups[level].left_out:
                subgroups[level].n = 0
        if not (sums := {level: own for level, own in sums.items() if example_count(own)}):
            return
        asked = Asked(column=column, levels=list(sums), second_step=True)
        spreads = self._ask(SubgroupScores(self.number, self.model, asked, by_level(sums))).tensors
        withheld = dict.fromkeys(self.overall.pooled("test"), site_scores.WITHHELD)
        for level, own in sums.items():
            scores = pooled_metrics(self.task, own)
            intervals = pooled_intervals(self.task, own, of_level(spreads, level))
            subgroups[level].n = example_count(own)
            subgroups[level].metrics = metrics_of(Scores({**withheld, **scores, **scores.causes}), intervals)
            subgroups[level].note = ""

    def _large_enough(self, column: str, count: int) -> list[int]:
        """Return the levels to ask of: those that are large enough in total, if the sites add to masked sums blindly.

        The patients are counted first, and only then, in the levels that have enough, by their outcome.
        """
        levels = list(range(count))
        least = max(self.overall.details[member.name].least for member in self.members)
        demands = [member.introduction.demands_sum for member in self.members]
        if least == 1 or not any(demands):
            return levels  # each site keeps back its own small subgroups
        if not all(demands):
            raise _Unanswered("only some of the sites demand the secure sum, so the others' sums could be subtracted")

        def is_enough(sizes: Iterable[int]) -> bool:
            return not any(0 < size < least for size in sizes)

        patients = {level: size for level, (size,) in enumerate(self._sizes(Asked(column=column, levels=levels))[:-1])}

        def has_enough(rest: list[int]) -> bool:
            return is_enough([sum(patients[level] for level in rest)])

        levels = without_small_rest(patients, [level for level in levels if has_enough([level])], has_enough)
        if not (levels and self.task.has_events):
            return levels
        *of_levels, of_rest = self._sizes(Asked(column=column, levels=levels, second_step=True))
        outcomes = dict(zip(levels, of_levels, strict=True))

        def has_enough_of_each(rest: list[int]) -> bool:
            parts = [of_rest, *(outcomes[level] for level in rest if level in outcomes)]
            return has_enough(rest) and is_enough(map(sum, zip(*parts, strict=True)))

        safe = [level for level in levels if is_enough(outcomes[level])]
        return without_small_rest(patients, safe, has_enough_of_each)

    def _sizes(self, asked: Asked) -> list[list[int]]:
        return self._ask(SubgroupSizes(self.number, self.model, asked)).tensors[SIZES].tolist()

    def _ask(self, query: Query) -> _Flagged:
        total = _Flagged()
        outcome = self.federation.ask(query, self.members, into=total)
        if len(total.sites) < len(self.members):
            reasons = [f"{site} gave no answer: {reason}" for site, reason in outcome.missing.items()]
            raise _Unanswered("; ".join(reasons) or outcome.problem)
        return total
