"""SCAFFOLD, option II (Karimireddy et al. 2020): control variates cancel each site's drift.

The server keeps c and site i keeps c_i. With L_i the distance that its steps travel under a gradient of 1:

    site:    step along g + c - c_i, and then set c_i <- c_i - c - delta_i / L_i
    server:  step along the mean delta, and add each c_i's change to c, weighted by the site's share of all sites

So c stays the weighted mean of all the c_i. The server works out each change itself, so only L_i travels up.
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

import umbel

State = dict[str, Tensor]


class Scaffold(umbel.Algorithm):
    """FedAvg for sites with unlike data: control variates correct each local gradient for the site's drift.

    The server sends its variate beside the weights, which doubles the download.
    """

    name: ClassVar[str] = "scaffold"
    downlink: ClassVar[Mapping[str, umbel.Part]] = {"variate": umbel.Part()}
    uplink: ClassVar[Mapping[str, umbel.Part]] = {"distance": umbel.Part(shape=(), from_steps=True)}
    coupled_state: ClassVar[bool] = True
    uses_distance: ClassVar[bool] = True

    def server_init(self, server: umbel.ServerRound) -> State:
        return {"variate": torch.zeros_like(server.weights)}

    def client_init(self, client: umbel.ClientRound) -> State:
        return {"variate": torch.zeros_like(client.weights)}

    def broadcast(self, state: State, server: umbel.ServerRound) -> State:
        return {"variate": state["variate"]}

    def local_step(self, step: umbel.LocalStep) -> None:
        if "correction" not in step.memory:
            step.memory["correction"] = step.received["variate"] - step.state["variate"]
        step.apply(step.gradient() + step.memory["correction"])

    def client_update(self, state: State, delta: Tensor, client: umbel.ClientRound) -> tuple[State, State]:
        change = -client.received["variate"] - delta / client.distance
        return {"variate": state["variate"] + change}, {"distance": client.distance}

    def server_receive(self, delta: Tensor, parts: State, server: umbel.ServerRound) -> State:
        if parts["distance"] <= 0:
            raise umbel.WireError("it claims to have travelled no distance")
        return {"gradient": -delta / parts["distance"]}

    def server_update(
        self, state: State, delta: Tensor, means: State, server: umbel.ServerRound
    ) -> tuple[State, Tensor]:
        mean_change = means["gradient"] - state["variate"]
        return {"variate": state["variate"] + server.share * mean_change}, delta
