"""Gradient compression through synthetic data (FedSynth, Hu et al. 2022)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from umbel.common.codecs.base import CodecContext
from umbel.common.codecs.synthetic import SyntheticCodec, gradient, model_at
from umbel.common.errors import UsageError
from umbel.common.model.optimizer import Optimizer


class FedSynth(SyntheticCodec):
    """Sends synthetic batches on which a few SGD steps lower the site's real loss. The receiver replays the steps."""

    name: ClassVar[str] = "fedsynth"
    reads_data: ClassVar[bool] = True
    wants_feedback: ClassVar[bool] = False  # its search follows the loss, so a residual would only move the scale

    batches: int = Field(20, ge=1, le=200, description="Synthetic batches, one for each replayed step.")
    batch_size: int = Field(1, ge=1, le=256, description="Examples in a synthetic batch.")
    replay_lr: float = Field(0.01, gt=0, description="The rate of the replayed steps.")
    steps: int = Field(20, ge=1, le=1000, description="Adam steps on the synthetic data.")
    lr: float = Field(0.03, gt=0, description="Adam's rate.")

    @property
    def count(self) -> int:
        return self.batches * self.batch_size

    def expand(self, inputs: Tensor, labels: Tensor, context: CodecContext) -> Tensor:
        vector = context.reference.vector
        for batch, targets in zip(inputs.split(self.batch_size), labels.split(self.batch_size), strict=True):
            vector = vector.sub(gradient(vector, batch, targets, context), alpha=self.replay_lr)
        return vector - context.reference.vector

    def scale(self, direction: Tensor, update: Tensor, context: CodecContext) -> Tensor:
        """Return the factor that scales the decoded update, `direction`, to the real update's norm, as the paper does.

        With error feedback, return the least-squares fit instead: at the published length the residual would grow.
        """
        return super().scale(direction, update, context) if context.feedback else update.norm() / direction.norm()

    def fit(self, direction: Tensor, size: float, context: CodecContext) -> tuple[Tensor, Tensor]:
        if context.real_loss is None:
            raise UsageError("fedsynth needs the site's data, so it works only on the uplink.", code="codec-needs-data")
        inputs, labels = self.noise(context)
        optimizer = Optimizer([inputs, labels], adam=True, momentum=None)
        for _ in range(self.steps):
            # Only the direction is searched for: at the update's own length, the loss judges what will be applied.
            moved = self.expand(inputs, labels, context)
            moved = moved * (size / moved.norm().clamp(min=1e-30))
            loss = context.real_loss(model_at(context.reference.vector + moved, context))
            slopes = torch.autograd.grad(loss, [inputs, labels], materialize_grads=True)
            inputs.grad, labels.grad = (slope.nan_to_num(0, 0, 0) for slope in slopes)
            optimizer.step(self.lr)
        return inputs, labels
