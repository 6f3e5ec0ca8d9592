"""What an algorithm's methods are handed. Every vector holds the model's shared parameters, flat."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

Tensors = dict[str, Tensor]
ExtraLoss = Callable[[nn.Module, Any], Tensor]


class LocalStep(ABC):
    """One batch of a site's training.

    Attributes:
        site: The site's name.
        round: The round, from 1.
        number: The step within the round, or within its phase, from 0.
        lr: This step's rate, after the schedule and the warm-up.
        start: The weights from which the round began: the global ones, unless `client_start` gave others.
        state: The site's state, which is read-only here.
        received: The parts that `broadcast` sent.
        memory: A dict of your own that lasts for the round's steps. `client_update` can read it.
        named: A function from a vector to a view of each parameter in it, under that parameter's name.
    """

    __slots__ = ("lr", "memory", "named", "number", "received", "round", "site", "start", "state")  # a typo is an error

    named: Callable[[Tensor], Tensors]
    site: str
    round: int
    number: int
    lr: float
    start: Tensor
    state: Mapping[str, Tensor]
    received: Mapping[str, Tensor]
    memory: dict[str, Any]

    @property
    @abstractmethod
    def weights(self) -> Tensor:
        """A copy of the weights as they stand. Assign a vector to move them without the optimiser."""

    @weights.setter
    @abstractmethod
    def weights(self, vector: Tensor) -> None: ...

    @abstractmethod
    def gradient(self, at: Tensor | None = None, *, raw: bool = False, extra: ExtraLoss | None = None) -> Tensor:
        """Return the gradient of the batch's loss, at the current weights or at `at`.

        It has `train.proximal` and `train.clip_grad_norm` in it, unless it is `raw`. A second call in one step sees
        the same dropout, and leaves the buffers as the first call left them.
        `extra(model, batch)` is added to the loss.
        """

    @abstractmethod
    def apply(self, gradient: Tensor) -> None:
        """Let the site's optimiser take a step along `gradient`. Site-only weights follow the last call above."""


class ClientRound(ABC):
    """One site's part in a round.

    Attributes:
        site: The site's name.
        round: The round, from 1.
        weights: The global weights that the site received.
        received: The parts that `broadcast` sent.
        memory: What `client_start` put here, and what the round's steps left in `LocalStep.memory`. Under
            provider-level privacy the steps leave nothing.
        named: A function from a vector to a view of each parameter in it, under that parameter's name.
    """

    named: Callable[[Tensor], Tensors]
    site: str
    round: int
    weights: Tensor
    received: Mapping[str, Tensor]
    memory: dict[str, Any]

    @property
    @abstractmethod
    def personal(self) -> Tensor | None:
        """The weights of the site's personal model, once `personal_step` has trained one."""

    @property
    @abstractmethod
    def distance(self) -> Tensor:
        """How far the round's steps would have moved a weight under a constant gradient of 1.

        For plain SGD that is the sum of the rates. It is never zero. The algorithm must set `uses_distance`.
        """

    @abstractmethod
    def gradient(self, at: Tensor | None = None) -> Tensor:
        """Return the mean gradient over all the site's training data, at the global weights or at `at`."""

    @abstractmethod
    def loss(self, at: Tensor | None = None) -> float:
        """Return the mean loss over all the site's training data, at the global weights or at the vector `at`."""


@dataclass(frozen=True, kw_only=True)
class ServerRound:
    """The server's part in a round.

    Attributes:
        round: The round, from 1.
        weights: The global weights from which the sites train.
        client_lr: The least rate at which a site takes the round's first step.
        named: A function from a vector to a view of each parameter in it, under that parameter's name.
        site: In `server_receive`, the name of the site whose update this is.
        count: In `server_update`, the number of updates. Under client-level privacy it is the expected number.
        share: In `server_update`, those sites' share of the weight of all sites.
        metrics: Numbers that you put here go into the round's line of metrics.jsonl, as `algorithm_NAME`.
    """

    round: int
    weights: Tensor
    client_lr: float
    named: Callable[[Tensor], Tensors]
    site: str = ""
    count: int = 0
    share: float = 0.0
    metrics: dict[str, float | Tensor] = field(default_factory=dict)
