"""The built-in selection rules."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from umbel.strategies.selection.base import Selection, SelectionRound


class Uniform(Selection):
    """Picks each round's sites at random, all with the same chance."""

    name: ClassVar[str] = "uniform"

    def choose(self, current: SelectionRound) -> Sequence[str]:
        return current.sample()


class PowerOfChoice(Selection):
    """Draws candidates in proportion to their sizes, and takes those with the highest loss (Cho et al. 2022)."""

    name: ClassVar[str] = "power-of-choice"
    asks_sites: ClassVar[bool] = True

    candidates: int | None = Field(None, ge=1, description="Sites asked for their loss. Unset: twice `per_round`.")

    def choose(self, current: SelectionRound) -> Sequence[str]:
        sizes = current.sizes()
        chances = np.array([sizes[site] for site in current.sites], float)
        count = min(len(chances), max(current.count, self.candidates or 2 * current.count))
        drawn = current.generator.choice(len(chances), count, replace=False, p=chances / chances.sum())
        candidates = [current.sites[place] for place in drawn]
        losses = current.losses(candidates)
        # A site that tells no loss comes last. Ties go by the order of the draw, which is random.
        return sorted(candidates, key=lambda site: -losses.get(site, -np.inf))[: current.count]
