"""What the sites of a provider-level run have said that they enforce. The run's guarantee claims no more."""

from collections.abc import Callable
from typing import Any

from umbel.privacy.terms import Terms

NAMED = 4  # of the sites that have one gap; one more is kept, to know that there are others


class Assurances:
    """Keeps the weakest terms that any site has had at any time in the run."""

    def __init__(self, saved: dict[str, Any] | None, save: Callable[[dict[str, Any]], object]) -> None:
        self._state = saved or {"gaps": {}, "epsilon": 0.0, "delta": 0.0, "extra_releases": {}}
        self._save = save

    @property
    def gaps(self) -> dict[int, list[str]]:
        """A few of the sites that have each gap."""
        return {int(gap): sites for gap, sites in self._state["gaps"].items()}

    @property
    def largest_budget(self) -> tuple[float, float]:
        """The largest epsilon and delta among the sites' totals."""
        return self._state["epsilon"], self._state["delta"]

    def extra_releases(self, site: str) -> int:
        """Return how many more releases the site has paid for than the server has asked it for."""
        return self._state["extra_releases"].get(site, 0)

    def hear(self, site: str, terms: Terms, *, asked: int) -> None:
        """Take in a site's terms. `asked` is the server's own count of its releases."""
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
