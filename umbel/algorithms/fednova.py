"""FedNova (Wang et al. 2020): sites that take more steps get no more say.

With L_i the distance that site i's steps travel under a gradient of 1, the server steps along
mean(L_i) * mean(delta_i / L_i). Equal distances give FedAvg.
"""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

import umbel

State = dict[str, Tensor]


class FedNova(umbel.Algorithm):
    """FedAvg in which each update is normalised by how far the site's local steps could have moved the weights."""

    name: ClassVar[str] = "fednova"
    # The distance is not declared `from_steps`: with the fixed steps that privacy would need, this is FedAvg anyway.
    uplink: ClassVar[Mapping[str, umbel.Part]] = {"distance": umbel.Part(shape=())}
    uses_distance: ClassVar[bool] = True

    def client_update(self, state: State, delta: Tensor, client: umbel.ClientRound) -> tuple[State, State]:
        return state, {"distance": client.distance}

    def server_receive(self, delta: Tensor, parts: State, server: umbel.ServerRound) -> State:
        # A tiny claim would inflate the update, and every site takes at least one step.
        distance = parts["distance"].clamp(min=server.client_lr / 2)
        return {"distance": distance, "normalised": delta / distance}

    def server_update(
        self, state: State, delta: Tensor, means: State, server: umbel.ServerRound
    ) -> tuple[State, Tensor]:
        return state, means["distance"] * means["normalised"]
