"""Training many jobs of any model as one batch with `torch.func.vmap`, to the plain loop's result up to rounding.

The jobs that train together are a stack. Each tensor that they may change has a row for each of them.
"""

from umbel.training.vectorised.clipping import clipped_sum
from umbel.training.vectorised.findings import Findings, Unsuited
from umbel.training.vectorised.probe import LEAST_JOBS, probe
from umbel.training.vectorised.stacks import train_stack

__all__ = ["LEAST_JOBS", "Findings", "Unsuited", "clipped_sum", "probe", "train_stack"]
