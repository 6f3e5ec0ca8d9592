"""Training many jobs of any model at once with `torch.func.vmap`, to the plain loop's result up to rounding.

A job is one site's or one provider's training in a round, and the jobs that train together are a client batch. Each
tensor that training may change gets a new first dimension, with one row for each job. `probe` decides before the run
whether a model can be trained this way, `train_client_batch` does the training, and `clipped_sum` uses the same
machinery for the per-example gradients of DP-SGD.
"""

from umbel.training.vectorised.client_batch import train_client_batch
from umbel.training.vectorised.clipping import clipped_sum
from umbel.training.vectorised.findings import Findings, Unsuited
from umbel.training.vectorised.probe import LEAST_JOBS, probe

__all__ = ["LEAST_JOBS", "Findings", "Unsuited", "clipped_sum", "probe", "train_client_batch"]
