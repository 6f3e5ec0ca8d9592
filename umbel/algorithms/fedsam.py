"""FedSAM (Qu et al. 2022; Caldarola et al. 2022): sites look for flat minima.

Each step takes the gradient g at the weights y, and then steps along the gradient at y + rho g / |g| on the same batch.
"""

from typing import ClassVar

from pydantic import Field

import umbel


class FedSam(umbel.Algorithm):
    """FedAvg with sharpness-aware local steps, which seek flat minima that generalise better, at twice the work."""

    name: ClassVar[str] = "fedsam"
    repeats_batch: ClassVar[bool] = True

    rho: float = Field(0.05, ge=0, description="The radius within which the loss should be low.")

    def local_step(self, step: umbel.LocalStep) -> None:
        ascent = step.gradient(raw=True)
        uphill = step.weights + self.rho * ascent / (ascent.norm() + 1e-12)
        step.apply(step.gradient(at=uphill))
