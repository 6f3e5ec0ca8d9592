"""Sharing each batch of one site among several GPUs, for `train.gpus`. docs/gpus.md is the guide.

Only the model is split, never the loss. When the task's loss calls the model, each GPU runs it on some rows of the
batch, and the loss gets all the outputs on the first GPU. So a loss may relate the examples in any way, and only the
model has to compute each example by itself. `independence` checks that before the first step.
"""

from umbel.training.gpus.split import SplitOverGpus

__all__ = ["SplitOverGpus"]
