"""Fine-tuning a causal language model."""

from umbel.tasks.causal_lm.task import CausalLmTask

__all__ = ["CausalLmTask"]
