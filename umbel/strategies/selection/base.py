"""The interface of a selection rule. docs/selection.md is the guide to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from torch import Tensor

from umbel.common.config.catalog import Plugin


class SelectionRound(ABC):
    """What a selection rule may know when it picks a round's sites.

    Attributes:
        round: The round, from 1.
        count: How many sites the round should have, which is `clients.per_round`.
        generator: Random numbers that follow from the run's seed and the round.
        state: Named tensors that you put here are here again in the next round, after a resume too.
    """

    round: int
    count: int
    generator: np.random.Generator
    state: dict[str, Tensor]

    @property
    @abstractmethod
    def sites(self) -> Sequence[str]:
        """The names of the sites that are connected, in alphabetical order."""

    @abstractmethod
    def sample(self) -> list[str]:
        """Return the names of the sites that the default rule, `uniform`, would pick in this round."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Return each connected site's number of training examples. A site that withholds its number counts as 1."""

    @abstractmethod
    def losses(self, sites: Sequence[str]) -> dict[str, float]:
        """Send some sites the global model, and return its mean loss on each site's training examples.

        The bytes count in the round's traffic. A site that fails, or whose policy withholds its loss, is left out.

        Args:
            sites: The names of the sites to ask.
        """


class Selection(Plugin):
    """Picks the sites of each synchronous round. A subclass's fields are the keys of `clients.selection_options`.

    Example:
        class InTurn(umbel.Selection):
            def choose(self, current):
                first = (current.round - 1) * current.count
                return [current.sites[(first + step) % len(current.sites)] for step in range(current.count)]

    Attributes:
        asks_sites: Whether the rule calls `sizes` or `losses`. Such a rule is refused under privacy or secure
            aggregation, where a site's own size and loss must stay hidden.
    """

    asks_sites: ClassVar[bool] = False

    @abstractmethod
    def choose(self, current: SelectionRound) -> Sequence[str]:
        """Return the names of the sites that are asked in this round: at most `current.count`, and each once.

        Args:
            current: The round, with the sites that can be picked.
        """
