"""The arguments of an algorithm's methods. Every vector in them holds the model's shared parameters, flat."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

Tensors = dict[str, Tensor]
ExtraLoss = Callable[[nn.Module, Any], Tensor]


class LocalStep(ABC):
    """What an algorithm's `local_step` gets for one batch: its gradient, the weights and the site's optimiser.

    Attributes:
        site: The site's name.
        round: The round, from 1.
        number: The step within the round, or within its phase, from 0.
        lr: This step's learning rate, after the schedule and the warm-up.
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

        A second call in one step sees the same dropout, and leaves the buffers as the first call left them.

        Args:
            at: The weights at which to take the gradient, as a vector.
            raw: Leave out `train.proximal` and `train.clip_grad_norm`, which are otherwise applied to the gradient.
            extra: A function of the model and the batch, whose result is added to the loss.
        """

    @abstractmethod
    def apply(self, gradient: Tensor) -> None:
        """Let the site's optimiser take a step, with its momentum and weight decay.

        Args:
            gradient: The vector that the optimiser gets as the shared weights' gradient. Weights that stay at the site
                get their own gradient from the last call of the method `gradient`.
        """


class ClientRound(ABC):
    """What an algorithm's methods at a site know of the round, and what they can compute on the site's data.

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
        """The weights of the site's personal model, or None until `personal_step` has trained that model."""

    @property
    @abstractmethod
    def distance(self) -> Tensor:
        """How far the round's steps would have moved a weight under a constant gradient of 1.

        For plain SGD the distance is the sum of the learning rates. It is never zero.
        An algorithm that reads the distance must set `uses_distance`.
        """

    @abstractmethod
    def gradient(self, at: Tensor | None = None) -> Tensor:
        """Return the mean gradient over all the site's training data.

        Args:
            at: The weights at which to take the gradient, as a vector. By default they are the global weights.
        """

    @abstractmethod
    def loss(self, at: Tensor | None = None) -> float:
        """Return the mean loss over all the site's training data, with the model in evaluation mode.

        Args:
            at: The weights to score, as a vector. By default they are the global weights.
        """


@dataclass(frozen=True, kw_only=True)
class ServerRound:
    """What an algorithm's methods at the server know of the round.

    Attributes:
        round: The round, from 1.
        weights: The global weights from which the sites train.
        client_lr: The learning rate of a site's first step in the round, or a tiny number if that rate is zero.
        named: A function from a vector to a view of each parameter in it, under that parameter's name.
        site: In `server_receive`, the name of the site whose update this is.
        count: In `server_update`, the number of updates. Under client-level privacy it is the expected number.
        share: In `server_update`, the weight of the sites that sent those updates, as a share of all sites' weight.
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
