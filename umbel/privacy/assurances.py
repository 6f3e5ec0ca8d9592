"""The server's record of the privacy policies that sites say they enforce. A run's guarantee claims no more."""

from collections.abc import Callable
from typing import Any

from umbel.privacy.terms import Terms

NAMED = 4  # the most sites that are named for one caveat; one more is stored, to show that there are others


class Assurances:
    """Tracks the weakest privacy policy that any site has reported at any time in a run.

    `saved` is the state of a resumed run, or None. `save` is called with the state whenever the state changes.
    """

    def __init__(self, saved: dict[str, Any] | None, save: Callable[[dict[str, Any]], object]) -> None:
        self._state = saved or {"gaps": {}, "epsilon": 0.0, "delta": 0.0, "extra_releases": {}}
        self._save = save

    @property
    def gaps(self) -> dict[int, list[str]]:
        """For each `Gap` that some site has reported, the names of the first few such sites."""
        return {int(gap): sites for gap, sites in self._state["gaps"].items()}

    @property
    def largest_budget(self) -> tuple[float, float]:
        """The largest epsilon and the largest delta among the sites' total privacy budgets."""
        return self._state["epsilon"], self._state["delta"]

    def extra_releases(self, site: str) -> int:
        """Return how many more noised releases the site says it has paid for than the server has requested from it."""
        return self._state["extra_releases"].get(site, 0)

    def hear(self, site: str, terms: Terms, *, asked: int) -> None:
        """Record the policy that a site reports. `asked` is how many releases the server has requested from it."""
        before = self._state
        gaps = dict(before["gaps"])
        for gap in (str(1 << bit) for bit in range(terms.gaps.bit_length()) if terms.gaps >> bit & 1):
            gaps[gap] = sorted({site, *gaps.get(gap, [])})[: NAMED + 1]
        extra = before["extra_releases"]
        if terms.releases - asked > self.extra_releases(site):
            extra = extra | {site: terms.releases - asked}
        self._state = {
            "gaps": gaps,
            "epsilon": max(before["epsilon"], terms.epsilon),
            "delta": max(before["delta"], terms.delta),
            "extra_releases": extra,
        }
        if self._state != before:
            self._save(self._state)
