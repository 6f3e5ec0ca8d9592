"""The interfaces of a learner: the server's code that decides what sites are asked and how answers update the model."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from umbel.common.errors import WireError
from umbel.common.model.layout import Weights
from umbel.common.round import Contribution, Member, Query, Total
from umbel.common.storage.state import State
from umbel.common.wire.binary import all_finite
from umbel.queries.evaluate import ScoredModel
from umbel.server.sites.recorder import Participation


class RoundSum(ABC):
    """Adds up the sites' answers in one round, for `ServerLearner.step`.

    Attributes:
        used: The sites whose answers have been added.
    """

    def __init__(self) -> None:
        self.used: list[Participation] = []

    @property
    def has_result(self) -> bool:
        """Whether the round's answers give the server anything to update the global model with."""
        return bool(self.used)

    @abstractmethod
    def add(self, contribution: Contribution) -> None: ...

    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """Return the round's metrics that follow from the answers. Call it after the server's step."""


class TensorSum(RoundSum):
    """Adds up a round's answers that are named tensors, as those to a solver or to a user's query are."""

    def __init__(self) -> None:
        super().__init__()
        self.total = Total()

    def add(self, contribution: Contribution) -> None:
        if not all(all_finite(tensor) for part in contribution.parts.values() for tensor in part.values()):
            raise WireError("it has numbers that are not finite, or too large to add")
        self.total.add(contribution)
        self.used += [Participation(site, None, 0) for site in contribution.sites]


class ServerLearner(ABC):
    """The server's side of a learning method: it builds each round's query, and turns the answers into new weights."""

    @property
    def is_done(self) -> bool:
        """Whether the method has reached its result, so that the run ends before its last round."""
        return False

    def why_unfinished(self) -> str:
        """Return why a run that ends now lacks its result, or "" if the method has no end of its own."""
        return ""

    def candidates(self, number: int, members: Sequence[Member]) -> Sequence[Member]:
        """Return the sites among which round `number`'s cohort is chosen, given all the run's connected sites."""
        return members

    def begin_round(self, number: int, members: Sequence[Member]) -> None:  # noqa: B027 (not every learner needs it)
        """Prepare for round `number`, given all the run's sites. Its global weights are already published."""

    @abstractmethod
    def query(self, number: int) -> Query: ...

    @abstractmethod
    def new_sum(self, number: int) -> RoundSum: ...

    @abstractmethod
    def step(self, weights: Weights, total: Any) -> Weights:
        """Return the next global weights, given the current ones and `total`, the sum of the sites' answers."""

    def scored_model(self, number: int, model: ScoredModel) -> ScoredModel:
        """Return a builder of each site's evaluation request: `model`, plus any server state that scoring needs."""
        return model

    def results(self) -> Mapping[str, Mapping[str, Tensor]]:
        """Return learned tensors other than the model, to save in the run folder, as {file stem: {name: tensor}}."""
        return {}

    def model_notes(self) -> dict[str, str]:
        """Return texts that belong to the global model as it stands, for the metadata of its file."""
        return {}

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def restore(self, state: State) -> None: ...


class MetricMeans:
    """Weighted means of the metrics that sites report. Not every site reports every metric."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, metrics: Mapping[str, float], weight: float) -> None:
        for name, value in metrics.items():
            if math.isfinite(value) and weight > 0:
                self._sums[name][0] += weight * value
                self._sums[name][1] += weight

    def result(self) -> dict[str, float]:
        return {name: float(f"{total / weight:.7g}") for name, (total, weight) in self._sums.items()}
