"""The algorithm interface. docs/algorithms.md is the guide to it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from torch import Tensor, nn

from umbel.algorithms.rounds import ClientRound, LocalStep, ServerRound, Tensors
from umbel.common.config.catalog import Plugin

if TYPE_CHECKING:
    from umbel.tasks import Task


@dataclass(frozen=True)
class Part:
    """A tensor that travels beside the model or the update. It is sent exactly, and counted in the bytes.

    Args:
        shape: Its shape, which is `()` for one number. By default it is a vector like the weights.
        from_steps: Whether it follows from the site's number of steps alone. No other part may leave a site under
            privacy, and this kind only if `train.steps` fixes that number.
    """

    shape: tuple[int, ...] | None = None
    from_steps: bool = False


@dataclass(frozen=True)
class Phase:
    """A stretch of a round's local training.

    Args:
        trains: The weights that change. The others stay as they are, with their buffers.
        epochs: Its length. By default that is `train.epochs` or `train.steps`.
    """

    trains: Literal["all", "shared", "site_only"] = "all"
    epochs: int | None = None


class Algorithm(Plugin):
    """What a site optimises, and what the server does with the result. Its fields are its keys under `[algorithm]`.

    Every method has FedAvg's behaviour by default, so a subclass writes only what differs. It keeps nothing on
    itself: state is a dict of named tensors that goes in and comes out, and Umbel saves it and rolls it back.

        class Pulled(umbel.Algorithm):
            mu: float = 0.01

            def local_step(self, step):
                step.apply(step.gradient() + self.mu * (step.weights - step.start))

    Attributes:
        downlink: The parts that `broadcast` returns.
        uplink: The parts that `client_update` returns.
        coupled_state: The server's state is a weighted sum of the sites' states. Umbel then starts both afresh when
            the sites change or one loses its state, and refuses what would break the sum.
        uses_distance: It reads `ClientRound.distance`, which only SGD with fresh momentum has.
        has_proximal_term: It pulls towards the global weights itself, so `train.proximal` is refused.
        fixed_server_rule: It needs the server to take its direction as it is, so other optimisers are refused.
    """

    downlink: ClassVar[Mapping[str, Part]] = {}
    uplink: ClassVar[Mapping[str, Part]] = {}
    coupled_state: ClassVar[bool] = False
    uses_distance: ClassVar[bool] = False
    has_proximal_term: ClassVar[bool] = False
    fixed_server_rule: ClassVar[bool] = False
    # Whether a step takes a second gradient. An algorithm that doesn't say so is stopped at that step instead.
    repeats_batch: ClassVar[bool] = False

    def server_init(self, server: ServerRound) -> Tensors:
        """Return the server's first state."""
        return {}

    def client_init(self, client: ClientRound) -> Tensors:
        """Return a site's first state. A site keeps state only if this method is written."""
        return {}

    def broadcast(self, state: Tensors, server: ServerRound) -> Tensors:
        """Return the parts that `downlink` declares, which go to every site of the round."""
        return {}

    def client_start(self, state: Tensors, client: ClientRound) -> Tensor:
        """Return the weights from which the site trains in this round. Its update is the change from those.

        By default they are the global weights. IFCA returns the broadcast model with the lowest `client.loss`, and
        leaves its choice in `client.memory` for `client_update`.

        Args:
            state: The site's state, which is read-only here.
            client: The site's round.
        """
        return client.weights

    def local_step(self, step: LocalStep) -> None:
        """Train on one batch."""
        step.apply(step.gradient())

    def client_update(self, state: Tensors, delta: Tensor, client: ClientRound) -> tuple[Tensors, Tensors]:
        """Return the site's next state, and the parts that `uplink` declares.

        `delta` is the update as the server will decode it, after any clipping, noise and compression. The state
        counts only if the server uses that update.
        """
        return state, {}

    def server_receive(self, delta: Tensor, parts: Tensors, server: ServerRound) -> Tensors:
        """Return the tensors of one site whose weighted means `server_update` needs. By default those are its parts."""
        return parts

    def server_update(
        self, state: Tensors, delta: Tensor, means: Tensors, server: ServerRound
    ) -> tuple[Tensors, Tensor]:
        """Return the server's next state, and the direction that its optimiser steps along.

        `delta` is the aggregate of the updates, and `means` has the means of what `server_receive` returned.
        """
        return state, delta

    def site_only(self, model: nn.Module, task: "Task") -> Collection[str]:
        """Return the names of the modules whose weights and buffers each site trains for itself and never sends."""
        return ()

    def phases(self) -> Sequence[Phase]:
        """Return the phases of a round's local training, in order."""
        return [Phase()]

    def personal_step(self, step: LocalStep) -> None:
        """Train the site's personal model on one batch. A site keeps such a model only if this method is written.

        It starts as a copy of the global model, trains after each update, and is what the site is scored with.
        `step.weights` are its weights, and `step.start` the global ones. Nothing of it reaches an update.
        """
        raise NotImplementedError

    def scored_weights(self, state: Tensors, client: ClientRound) -> Tensor:
        """Return the weights with which a site is scored, and which it keeps as its own model.

        Without this method a site is scored with its personal model if it has one, and else with the global model.

        Args:
            state: The site's state after its last update that the server used.
            client: The site's round. `client.received` has the parts that `broadcast` gives after the round.
        """
        raise NotImplementedError
