"""Which portion of the LoRA adapters a site trains and sends in a round."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from umbel.common.config.schema import LoraConfig
from umbel.common.model.layout import Factors, Layout
from umbel.common.model.portion import Portion

T = TypeVar("T")

# The factor that starts at random rests in round 1: while the other is zero, it would get no gradient anyway. In an
# embedding's adapter that is B.
_RESTING = (
    (".lora_A.default.weight", ".lora_embedding_B.default"),
    (".lora_B.default.weight", ".lora_embedding_A.default"),
)


def turns_of(layout: Layout, config: LoraConfig) -> list[Portion]:
    """Return the portions that the rounds train in turn: all the weights, or B and then A under `lora.alternate`.

    While all sites hold one factor fixed, the mean of the other gives exactly the mean of their products (RoLoRA, Chen
    et al. 2025). Whatever else trains, such as a head, is in both portions.
    """
    if not config.alternate:
        return [Portion(layout)]
    return [
        Portion(layout, {slot.name: slot.shape for slot in layout.shared if not slot.name.endswith(resting)})
        for resting in _RESTING
    ]


def first_components(layout: Layout, adapters: Sequence[Factors], rank: int) -> Portion:
    """Return what a site of this rank holds: the first rows of each A, the first columns of each B, and the rest."""
    shapes = {slot.name: list(slot.shape) for slot in layout.shared}
    for adapter in adapters:
        shapes[layout.shared[adapter.a].name][0] = rank
        shapes[layout.shared[adapter.b].name][1] = rank
    return Portion(layout, {name: torch.Size(shape) for name, shape in shapes.items()})


def in_turn(each_turn: Sequence[T], number: int) -> T:
    """Return the item of round `number`, from a list with an item for each of the turns that the rounds take."""
    return each_turn[(number - 1) % len(each_turn)]
