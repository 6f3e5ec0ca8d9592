"""What a real site may tell of its cohort, so that neither a sum nor the difference of two rests on a few patients."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from umbel.common.failures import DataError, Failure
from umbel.data.tables.frames import as_categories
from umbel.statistics.cohort.outline import Outline, Variable, outline_of
from umbel.statistics.cohort.rows import CohortRows, Design, Mask
from umbel.statistics.cohort.survival import Floats, round_up, safe_cuts


@dataclass(frozen=True)
class Released:
    """The sets of rows over which a site has sent sums before.

    Attributes:
        members: For each set, whether each of the table's present rows is in it.
        gone: For each set, how many of its rows the table no longer has.
    """

    members: Mask
    gone: NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Holds one site's cohort against its least sizes. "A few" patients are at least one, and fewer than the size.

    Attributes:
        least: The fewest patients in a group or behind a mean. It holds under masks too, since a total over a group
            of one patient would be that patient's record.
        least_in_counts: The fewest patients in a count. It is 1 if the counts go only into a secure sum.
        earlier_groups: The groups of the site's earlier answers.
        earlier_periods: The rows whose event, or whose censoring, earlier answers have placed before some time.
        held_out: The rows that the study keeps out of its exact fit, for testing or validation.
        has_changed: Whether a few patients have come, gone or changed since the site's plain statistics.
    """

    rows: CohortRows
    design: Design
    least: int
    least_in_counts: int
    earlier_groups: Released
    earlier_periods: Released
    held_out: Mask
    has_changed: bool

    @cached_property
    def groups(self) -> list[Mask]:
        """The site's groups, and then the rows that are left out, which the plain statistics show by subtraction."""
        codes = self.rows.group_codes(self.rows.group_names())
        used = self.rows.used
        return [*(used & (codes == code) for code in np.unique(codes[used])), ~used]

    def outline(self) -> Outline:
        """Return what the site can tell, or raise `DataError` with the reason why it can tell nothing."""
        rows = self.rows
        self._require_safe_groups()
        whole = outline_of(rows, self.design)
        horizon = whole.horizon
        if rows.times is not None:  # the longest follow-up is one patient's
            latest_first = np.flatnonzero(rows.used)[np.argsort(-rows.times[rows.used])]
            firsts = np.sort(np.unique(rows.patients[latest_first], return_index=True)[1])
            horizon = round_up(rows.times[latest_first[firsts[self.least - 1]]])
        is_complete_safe = not any(
            self._are_few(rows.used & part, self.least_in_counts) for part in (rows.complete, ~rows.complete)
        )
        return Outline(
            groups=whole.groups,
            variables=tuple(map(self._limited, whole.variables)),
            horizon=horizon,
            tells_complete=is_complete_safe,
            least=self.least,
        )

    def cuts(self, grid: Floats) -> list[int]:
        """Return the places in the grid at which the site's intervals may end. Any subset of them is safe too."""
        if self.least_in_counts == 1 or self.rows.times is None:
            return list(range(len(grid)))
        intervals = grid.searchsorted(self.rows.times)

        def can_split(first: int, cut: int, end: int) -> bool:
            before = intervals <= cut
            halves = (before & (intervals >= first), ~before & (intervals < end))
            if any(self._are_few(half & each, self.least_in_counts) for half in halves for each in self._endings):
                return False
            return not any(self._is_near(before & each, self.earlier_periods) for each in self._endings)

        return safe_cuts(len(grid), can_split)

    def periods(self, times: Floats) -> list[Mask]:
        """Return the sets of rows that counts up to these times would release, to be remembered for later answers."""
        if self.least_in_counts == 1 or self.rows.times is None:
            return []
        return [each & (self.rows.times <= time) for each in self._endings for time in [*times, np.inf]]

    @cached_property
    def _endings(self) -> list[Mask]:
        """Each group's rows with an event, and its censored rows."""
        if (events := self.rows.events) is None:
            return []
        return [group & ending for group in self.groups[:-1] for ending in (events, ~events)]

    def _require_safe_groups(self) -> None:
        least = self.least
        if len(np.unique(self.rows.patients[self.rows.used])) < least:
            raise DataError(f"It has fewer than {least} patients to describe.", Failure.TOO_FEW_PATIENTS)
        if any(self._are_few(each, least) for each in self.groups):
            raise DataError(f"A group of {self.design.by!r} has fewer than {least} patients.", Failure.SMALL_GROUP)
        if any(self._are_few(each, self.least_in_counts) for each in self._endings):
            raise DataError(f"A group has fewer than {least} events, or censorings.", Failure.SMALL_GROUP)
        if any(self._are_few(each & self.held_out, self.least_in_counts) for each in self.groups):
            raise DataError(
                f"A group has fewer than {least} test patients, whose records would be the group's sums less the "
                "fit's. Set task.test_share=0, or demand the secure sum.",
                Failure.FEW_HELD_OUT,
            )
        is_near = any(self._is_near(each, self.earlier_groups) for each in self.groups) or self._has_near_union()
        if is_near or self.has_changed:
            raise DataError(
                f"A group differs by fewer than {least} patients from one that the site has described before. To "
                "describe it anyway, which would show those patients, delete cohorts/ and described/ in its state.",
                Failure.NEAR_EARLIER_GROUP,
            )

    def _has_near_union(self) -> bool:
        """Return whether some groups together are nearly an earlier group, or some earlier ones nearly a group."""
        earlier = self.earlier_groups
        present = Released(np.array(self.groups), np.zeros(len(self.groups), np.int64))
        for wholes, parts in ((earlier, present), (present, earlier)):
            for whole, gone in zip(wholes.members, wholes.gone, strict=True):
                inside = np.array([self._are_under(part & ~whole, self.least) for part in parts.members], bool)
                inside &= (parts.members & whole).any(axis=1)
                target = Released(whole[None], np.array([gone + parts.gone[inside].sum()]))
                if inside.any() and self._is_near(parts.members[inside].any(axis=0), target):
                    return True
        return False

    def _limited(self, variable: Variable) -> Variable:
        """Return a variable with only the levels that may be named, or marked as withheld."""
        column = self.rows.frame[variable.name]
        filled = column.notna().to_numpy()
        is_number = variable.kind == "number"
        least = self.least if is_number else self.least_in_counts
        is_safe = not any(
            self._are_few(group & ~filled, self.least_in_counts)
            or self._are_few(group & filled, least)
            or (least > 1 and self._is_near(group, self.earlier_groups, among=filled))
            for group in self.groups
        )
        codes, labels = (as_categories(column) if variable.kind == "category" else column).factorize()
        if is_safe and least > 1:
            for group in self.groups:
                values, counts = np.unique(codes[group & filled], return_counts=True)
                if not is_number:
                    is_safe &= not any(self._are_few(group & (codes == value), least) for value in values)
                elif len(values):  # the mean would show a few patients who differ from all the others
                    is_safe &= not self._are_few(group & filled & (codes != values[counts.argmax()]), least)
        if not is_safe:
            return Variable(name=variable.name, kind="category" if variable.levels else "number", withheld="few")
        used = self.rows.used
        named = [
            each for each in variable.levels if not self._are_few(used & (codes == labels.get_loc(each)), self.least)
        ]
        return variable.model_copy(update={"levels": tuple(named)})

    def _are_few(self, chosen: Mask, least: int) -> bool:
        return bool(chosen.any()) and self._are_under(chosen, least)

    def _are_under(self, chosen: Mask, least: int) -> bool:
        return int(np.count_nonzero(chosen)) < least * self._most_rows and self._patients_in(chosen) < least

    def _patients_in(self, chosen: Mask) -> int:
        return len(np.unique(self.rows.patients[chosen]))

    @cached_property
    def _most_rows(self) -> int:
        """The most rows that one patient has, which tells without counting patients that a large set has enough."""
        return int(np.bincount(self.rows.patients).max(initial=1))

    def _is_near(self, chosen: Mask, earlier: Released, among: Mask | None = None) -> bool:
        """Return whether the difference of sums over these rows and over an earlier set would be a few patients'."""
        differing = earlier.members ^ chosen
        if among is not None:
            differing &= among
        sizes = np.count_nonzero(differing, axis=1)
        for place in np.flatnonzero(sizes < 2 * self.least * self._most_rows):
            added = self._patients_in(differing[place] & chosen)
            removed = self._patients_in(differing[place] & ~chosen) + earlier.gone[place]
            if 0 < max(added, removed) < self.least:
                return True
        return False
