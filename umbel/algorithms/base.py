"""The algorithm interface. docs/own-algorithm.md is the guide to it."""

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
    """Declares a tensor that an algorithm sends beside the model or the update, uncompressed and counted in the bytes.

    Args:
        shape: The tensor's shape, which is `()` for one number. By default the tensor is a vector like the weights.
        from_steps: Whether the value depends only on the site's number of steps, and not on its data. Under privacy a
            site may send only such parts, and only if `train.steps` fixes that number.
    """

    shape: tuple[int, ...] | None = None
    from_steps: bool = False


@dataclass(frozen=True)
class Phase:
    """A stretch of a round's local training in which only some of the weights may change, as in FedRep.

    Args:
        trains: The weights that change. The others stay as they are, with their buffers.
        epochs: The phase's passes over the data. By default `train.epochs` or `train.steps` sets its length.
    """

    trains: Literal["all", "shared", "site_only"] = "all"
    epochs: int | None = None


class Algorithm(Plugin):
    """What a site optimises, and what the server does with the result. Its fields are its keys under `[algorithm]`.

    Every method has FedAvg's behaviour by default, so a subclass writes only what differs. An algorithm keeps
    nothing on `self`. Its state is a dict of named tensors that the methods take and return, which Umbel saves, and
    rolls back when an update goes unused.

    Example:
        class Pulled(umbel.Algorithm):
            mu: float = 0.01

            def local_step(self, step):
                step.apply(step.gradient() + self.mu * (step.weights - step.start))

    Attributes:
        downlink: The parts that `broadcast` returns.
        uplink: The parts that `client_update` returns.
        coupled_state: The server's state is a weighted sum of the sites' states. Umbel then starts both afresh when
            the sites change or one loses its state, and refuses what would break the sum.
        uses_distance: The algorithm reads `ClientRound.distance`, which is defined only for SGD with fresh momentum.
        has_proximal_term: The algorithm pulls towards the global weights itself, so `train.proximal` is refused.
        fixed_server_rule: The server must add the algorithm's direction as it is, so server optimisers are refused.
        repeats_batch: A local step takes a second gradient of its batch. Settings that allow only one are then refused
            before the run, and not at that step.
    """

    downlink: ClassVar[Mapping[str, Part]] = {}
    uplink: ClassVar[Mapping[str, Part]] = {}
    coupled_state: ClassVar[bool] = False
    uses_distance: ClassVar[bool] = False
    has_proximal_term: ClassVar[bool] = False
    fixed_server_rule: ClassVar[bool] = False
    repeats_batch: ClassVar[bool] = False

    def server_init(self, server: ServerRound) -> Tensors:
        """Return the algorithm's state at the server before the first round, as named tensors.

        Args:
            server: The server's round.
        """
        return {}

    def client_init(self, client: ClientRound) -> Tensors:
        """Return the algorithm's state at a site before its first round. Without this method sites keep no state.

        Args:
            client: The site's round.
        """
        return {}

    def broadcast(self, state: Tensors, server: ServerRound) -> Tensors:
        """Return the extra tensors, declared in `downlink`, that the server sends with the model to the round's sites.

        Args:
            state: The server's state, which is read-only here.
            server: The server's round.
        """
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
        """Train a site's model on one batch. By default the site's optimiser steps along the batch's gradient.

        Args:
            step: The batch's gradient, the weights and the optimiser.
        """
        step.apply(step.gradient())

    def client_update(self, state: Tensors, delta: Tensor, client: ClientRound) -> tuple[Tensors, Tensors]:
        """After local training, return the site's next state and the extra tensors to send, as declared in `uplink`.

        The site keeps the new state only if the server uses this round's update.

        Args:
            state: The site's state before the round.
            delta: The site's update as the server will decode it, after any clipping, noise and compression.
            client: The site's round.
        """
        return state, {}

    def server_receive(self, delta: Tensor, parts: Tensors, server: ServerRound) -> Tensors:
        """Turn one site's update into named tensors, which Umbel averages over the sites for `server_update`.

        By default the tensors are the site's parts. Raise `umbel.WireError` to set the update aside.

        Args:
            delta: The site's decoded update.
            parts: What the site's `client_update` sent with the update.
            server: The server's round, whose `site` is the site's name.
        """
        return parts

    def server_update(
        self, state: Tensors, delta: Tensor, means: Tensors, server: ServerRound
    ) -> tuple[Tensors, Tensor]:
        """Return the server's next state, and the direction that its optimiser steps along.

        Args:
            state: The server's state before the round.
            delta: The aggregate of the round's updates.
            means: The weighted means, over the round's sites, of what `server_receive` returned.
            server: The server's round.
        """
        return state, delta

    def site_only(self, model: nn.Module, task: "Task") -> Collection[str]:
        """Return the names of the modules whose weights and buffers each site trains for itself and never sends.

        Args:
            model: The task's model.
            task: The run's task, whose `head(model)` names the model's last layers.
        """
        return ()

    def phases(self) -> Sequence[Phase]:
        """Return the phases of a round's local training, in order. By default one phase trains all the weights."""
        return [Phase()]

    def personal_step(self, step: LocalStep) -> None:
        """Train the site's personal model on one batch. A site keeps such a model only if this method is written.

        The personal model starts as a copy of the global model, and trains after the site's update in each round. The
        site is scored with the personal model, and never sends any of it.

        Args:
            step: The batch. `step.weights` are the personal model's weights, and `step.start` the global weights.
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
