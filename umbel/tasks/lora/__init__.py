"""Low-rank adapters (Hu et al. 2022) for any task's model, through `peft`."""

from umbel.tasks.lora.adapters import add_adapters, find_factors, is_adapter, mixing_weights
from umbel.tasks.lora.export import remove_adapters, save_adapter
from umbel.tasks.lora.targets import adapted_by_default

__all__ = [
    "adapted_by_default",
    "add_adapters",
    "find_factors",
    "is_adapter",
    "mixing_weights",
    "remove_adapters",
    "save_adapter",
]
