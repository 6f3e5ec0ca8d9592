"""Ditto (Li et al. 2021): beside FedAvg, each site trains a personal model v that is pulled towards the global one.

v steps along g(v) + pull (v - x), where x is the global model that the site received. The paper calls the pull lambda.
"""

from typing import ClassVar

from pydantic import Field

import umbel


class Ditto(umbel.Algorithm):
    """FedAvg in which each site also trains a personal model, pulled towards the global one, to fit its own data."""

    name: ClassVar[str] = "ditto"

    pull: float = Field(0.1, ge=0, description="The paper's lambda, usually 0.1 to 1. At 0 a site trains alone.")

    def personal_step(self, step: umbel.LocalStep) -> None:
        step.apply(step.gradient() + self.pull * (step.weights - step.start))
