"""Single-step synthetic features (3SFC, Zhou et al. 2023)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import CodecContext
from umbel.common.codecs.synthetic import SyntheticCodec, gradient


class ThreeSfc(SyntheticCodec):
    """A codec that sends a few synthetic examples, from whose gradient the receiver recovers the update's direction."""

    name: ClassVar[str] = "3sfc"

    samples: int = Field(4, ge=1, le=1024, description="Synthetic examples.")
    steps: int = Field(10, ge=1, le=1000, description="L-BFGS steps, of up to 5 iterations each.")

    @property
    def count(self) -> int:
        return self.samples

    def expand(self, inputs: Tensor, labels: Tensor, context: CodecContext) -> Tensor:
        return gradient(context.reference.vector, inputs, labels, context)

    def fit(self, direction: Tensor, size: float, context: CodecContext) -> tuple[Tensor, Tensor]:
        inputs, labels = self.noise(context)
        optimizer = torch.optim.LBFGS([inputs, labels], max_iter=5, history_size=10, line_search_fn="strong_wolfe")
        best = 2.0, inputs.detach().clone(), labels.detach().clone()

        def misfit() -> Tensor:
            nonlocal best
            made = self.expand(inputs, labels, context)
            loss = 1 - (made @ direction).abs() / (made @ made + 1e-30).sqrt()
            slopes = torch.autograd.grad(loss, [inputs, labels], materialize_grads=True)
            inputs.grad, labels.grad = (slope.nan_to_num(0, 0, 0).contiguous() for slope in slopes)
            if (value := float(loss.detach())) < best[0]:  # the line search's last point need not be its best
                best = value, inputs.detach().clone(), labels.detach().clone()
            return loss.detach().nan_to_num(1, 1, 1)

        for _ in range(self.steps):
            optimizer.step(misfit)
        return best[1:]
