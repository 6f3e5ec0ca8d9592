"""Low-rank adapters (Hu et al. 2022) for any task's model, through `peft`."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from umbel.common.config.extras import require
from umbel.common.config.schema import LoraConfig
from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError
from umbel.common.model.layout import Factors, Layout

_A = ".lora_A.default.weight"
_B = ".lora_B.default.weight"
_MIXING = ".lora_A.default.mixing"


def add_adapters(model: nn.Module, config: LoraConfig, *, targets: Collection[str], beside: Collection[str]) -> None:
    """Freeze `model`, apart from the parts in `beside`, and add adapters that change no output yet."""
    adaptable = [name for name, module in model.named_modules() if _adaptable(module)]
    chosen = _matching(adaptable, config.targets or targets, "lora.targets") if config.targets or targets else adaptable
    if not any(chosen):
        raise UsageError("lora.rank: the model holds no linear or convolutional layer to adapt.")
    parts: dict[str, Any] = {**dict(model.named_modules()), **dict(model.named_parameters())}
    trained = [parts[name] for name in _matching(parts, beside if config.train is None else config.train, "lora.train")]
    trained = [each for part in trained for each in (part.parameters() if isinstance(part, nn.Module) else [part])]
    require("peft", extra="lora").inject_adapter_in_model(_peft_config(config, chosen), model)
    for parameter in trained:
        parameter.requires_grad_(True)
    for layer in _adapted(model).values():
        first = layer.lora_A["default"]
        first.requires_grad_(not config.freeze_a)
        if config.adapters > 1:  # they lie side by side in one wide adapter, whose rows of A they share out
            first.mixing = nn.Parameter(torch.ones(config.adapters))
            first.register_forward_hook(_mix)


def mixing_weights(model: nn.Module) -> list[str]:
    return [name for name in model.state_dict() if name.endswith(_MIXING)]


def find_factors(layout: Layout, config: LoraConfig) -> list[Factors]:
    """Return the adapters whose two factors are both among the shared parameters."""
    places = {slot.name: index for index, slot in enumerate(layout.shared)}
    layers = [name.removesuffix(_A) for name in places if name.endswith(_A)]
    rank = config.rank or 0
    return [
        Factors(places[layer + _A], places[layer + _B], slice(index * rank, (index + 1) * rank))
        for layer in layers
        for index in range(config.adapters)
    ]


def save_adapter(model: nn.Module, config: LoraConfig, folder: Path) -> None:
    """Write the model's adapters into `folder`, in the form that `peft.PeftModel.from_pretrained` reads."""
    _fold_mixing(model)
    tensors = require("peft", extra="lora").get_peft_model_state_dict(model, save_embedding_layers=False)
    _peft_config(config, list(_adapted(model))).save_pretrained(str(folder))
    named = {f"base_model.model.{name}": tensor.cpu().contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def remove_adapters(model: nn.Module, *, merge: bool) -> None:
    """Put the model's own layers back in place of the adapted ones. `merge` keeps what the adapters learned."""
    _fold_mixing(model)
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for name, layer in _adapted(model).items():
        if merge:
            if uses[id(layer.get_base_layer().weight)] > 1:
                raise UsageError(
                    f"The weight of {name} is tied to another, so no adapter can be merged into it. Drop --merged."
                )
            layer.merge()
        model.set_submodule(name, layer.get_base_layer())


def _peft_config(config: LoraConfig, targets: list[str]) -> Any:
    rank = config.rank or 0
    return require("peft", extra="lora").LoraConfig(
        r=rank * config.adapters,
        lora_alpha=(config.alpha or rank) * config.adapters,
        lora_dropout=config.dropout,
        use_dora=config.dora,
        target_modules="|".join(map(re.escape, targets)),  # a list would be matched by its names' ends
    )


def _adaptable(module: nn.Module) -> bool:
    """Return whether `module` is a linear or ungrouped convolutional layer that can take an adapter.

    Subclasses are left out: torch's own attention, for one, reads its layer's weight and never calls it.
    """
    if type(module) is nn.Conv2d:
        return module.groups == 1
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"  # GPT-2's linear layer


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _matching(names: Collection[str], endings: Collection[str], key: str) -> list[str]:
    found: dict[str, None] = {}
    for ending in endings:
        if not (matches := [name for name in names if f".{name}".endswith(f".{ending}")]):
            last_parts = {name.rpartition(".")[2] for name in names if name}
            raise UsageError(f"{key}: the model has no such part as {ending!r}. {suggest(ending, last_parts)}")
        found |= dict.fromkeys(matches)
    return list(found)


def _row_weights(first: Any) -> Tensor:
    return first.mixing.repeat_interleave(len(first.weight) // len(first.mixing))


def _mix(first: Any, _: object, output: Tensor) -> Tensor:
    weights = _row_weights(first).to(output.dtype)
    return output * (weights[:, None, None] if isinstance(first, nn.Conv2d) else weights)


@torch.no_grad()
def _fold_mixing(model: nn.Module) -> None:
    for layer in _adapted(model).values():
        if hasattr(first := layer.lora_A["default"], "mixing"):
            first.weight.view(len(first.weight), -1).mul_(_row_weights(first)[:, None])
            first._forward_hooks.clear()
            del first.mixing
