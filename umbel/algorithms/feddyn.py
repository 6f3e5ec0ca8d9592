"""FedDyn (Acar et al. 2021): a changing linear penalty makes each site's optimum the global one.

The server keeps h and site i keeps h_i. With y the site's model and x the global one:

    site:    step along g - h_i + alpha (y - x), and then set h_i <- h_i - alpha delta_i
    server:  subtract alpha delta_i from h, weighted by the site's share of all sites
             and then set x <- x + delta - h / alpha

So h stays the weighted mean of all the h_i, and nothing extra travels.
"""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

import umbel

State = dict[str, Tensor]


class FedDyn(umbel.Algorithm):
    """FedAvg for sites with unlike data: a changing penalty steers local training to the global optimum."""

    name: ClassVar[str] = "feddyn"
    coupled_state: ClassVar[bool] = True
    has_proximal_term: ClassVar[bool] = True
    fixed_server_rule: ClassVar[bool] = True

    alpha: float = Field(0.01, gt=0, description="The strength of the penalty, usually 0.01 to 0.1.")

    def server_init(self, server: umbel.ServerRound) -> State:
        return {"penalty": torch.zeros_like(server.weights)}

    def client_init(self, client: umbel.ClientRound) -> State:
        return {"penalty": torch.zeros_like(client.weights)}

    def local_step(self, step: umbel.LocalStep) -> None:
        step.apply(step.gradient() - step.state["penalty"] + self.alpha * (step.weights - step.start))

    def client_update(self, state: State, delta: Tensor, client: umbel.ClientRound) -> tuple[State, State]:
        return {"penalty": state["penalty"] - self.alpha * delta}, {}

    def server_update(
        self, state: State, delta: Tensor, means: State, server: umbel.ServerRound
    ) -> tuple[State, Tensor]:
        penalty = state["penalty"] - self.alpha * server.share * delta
        return {"penalty": penalty}, delta - penalty / self.alpha
