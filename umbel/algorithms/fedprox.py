"""FedProx (Li et al. 2020): a site steps along g + mu (y - x), where y is its model and x the global one."""

from typing import ClassVar

from pydantic import Field

import umbel


class FedProx(umbel.Algorithm):
    """FedAvg for sites with unlike data: each local step is pulled towards the global weights, to limit drift."""

    name: ClassVar[str] = "fedprox"
    has_proximal_term: ClassVar[bool] = True

    mu: float = Field(0.01, ge=0, description="The strength of the pull towards the global weights.")

    def local_step(self, step: umbel.LocalStep) -> None:
        step.apply(step.gradient() + self.mu * (step.weights - step.start))
