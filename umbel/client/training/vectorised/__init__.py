"""Training many jobs of any model as one batch with `torch.func.vmap`, to the plain loop's result up to rounding.

The jobs that train together are a stack. Each tensor that they may change has a row for each of them.
"""

from umbel.client.training.vectorised.clipping import clipped_sum
from umbel.client.training.vectorised.findings import Findings, Unsuited
from umbel.client.training.vectorised.probe import LEAST_JOBS, probe
from umbel.client.training.vectorised.stacks import train_stack

__all__ = ["LEAST_JOBS", "Findings", "Unsuited", "clipped_sum", "probe", "train_stack"]
