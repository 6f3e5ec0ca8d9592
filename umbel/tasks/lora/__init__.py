"""Low-rank adapters (Hu et al. 2022) for any task's model, through `peft`."""

from umbel.tasks.lora.adapters import add_adapters, find_factors, is_adapter, mixing_weights
from umbel.tasks.lora.export import remove_adapters, save_adapter, save_hub_card
from umbel.tasks.lora.new_layers import RandomWeights
from umbel.tasks.lora.portions import first_components, in_turn, turns_of
from umbel.tasks.lora.published import Base, base_of
from umbel.tasks.lora.targets import adapted_by_default

__all__ = [
    "Base",
    "RandomWeights",
    "adapted_by_default",
    "add_adapters",
    "base_of",
    "find_factors",
    "first_components",
    "in_turn",
    "is_adapter",
    "mixing_weights",
    "remove_adapters",
    "save_adapter",
    "save_hub_card",
    "turns_of",
]
