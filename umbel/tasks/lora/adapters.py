"""Adding LoRA adapters to a model, and finding their tensors in it."""

import re
import warnings
from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from umbel.common.config.extras import require
from umbel.common.config.schema import LoraConfig
from umbel.common.errors import UsageError
from umbel.common.model.layout import Factors, Layout
from umbel.tasks.lora.targets import choose_layers, matching, require_suited

_FACTORS = {
    ".lora_A.default.weight": ".lora_B.default.weight",
    ".lora_embedding_A.default": ".lora_embedding_B.default",
}
_MIXING = ".lora_A.default.mixing"


def add_adapters(
    model: nn.Module,
    config: LoraConfig,
    *,
    targets: Collection[str],
    beside: Collection[str],
    new: Collection[str] = (),
    float32: bool = False,
) -> list[str]:
    """Freeze `model` and add LoRA adapters, which change no output until they are trained.

    `targets` and `beside` are the task's defaults for `lora.targets` and `lora.train`: the layers to adapt, and the
    parts to train in full. The parts that are `new` to a pretrained model train in full too, unless `lora.train` is
    empty, and then get an adapter only if `lora.targets` asks for one. Return the layers that stay frozen without an
    adapter although a user might expect one, for a warning.
    """
    new = () if config.train == () else new
    chosen, passed_over = choose_layers(model, config.targets or targets)
    if not config.targets:
        chosen = [name for name in chosen if name not in new] or chosen
    for name in chosen:
        require_suited(name, model.get_submodule(name), config)
    parts: dict[str, Any] = {**dict(model.named_modules()), **dict(model.named_parameters())}
    named = matching(parts, beside if config.train is None else config.train, "lora.train")
    trained = [parts[name] for name in (*named, *new)]
    trained = [each for part in trained for each in (part.parameters() if isinstance(part, nn.Module) else [part])]
    peft = require("peft", extra="lora")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft sets for each layer by itself
        try:
            peft.inject_adapter_in_model(peft_config(config, chosen), model)
        except ValueError as error:
            raise UsageError(f"lora.targets: {error}", code="bad-lora-targets") from None
    for parameter in trained:
        parameter.requires_grad_(True)
    for layer in adapted_layers(model).values():
        _configure_layer(layer, config)
    for name, parameter in model.named_parameters():
        if float32 and is_adapter(name):
            parameter.data = parameter.data.float()
    _unfuse(model)
    return [name for name in passed_over if not any(each.requires_grad for each in parts[name].parameters())]


def is_adapter(name: str) -> bool:
    """Return whether the tensor of this name belongs to a LoRA adapter."""
    return ".lora_" in name


def mixing_weights(model: nn.Module) -> list[str]:
    """Return the names of the weights with which a site mixes a layer's several LoRA adapters (`lora.adapters` > 1)."""
    return [name for name in model.state_dict() if name.endswith(_MIXING)]


def find_factors(layout: Layout, config: LoraConfig) -> list[Factors]:
    """Return where the matrices A and B of each adapter are among the shared parameters, for LoRA's aggregators.

    An adapter with a frozen matrix, or on a grouped convolution, is no product of two shared matrices and is left out.
    """
    places = {slot.name: index for index, slot in enumerate(layout.shared)}
    pairs = [
        (place, places.get(name.removesuffix(a) + b))
        for name, place in places.items()
        for a, b in _FACTORS.items()
        if name.endswith(a)
    ]
    rank = config.rank or 0
    return [
        Factors(a, b, slice(index * rank, (index + 1) * rank))
        for a, b in pairs
        if b is not None and layout.shared[a].shape[0] == layout.shared[b].shape[1]
        for index in range(config.adapters)
    ]


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def peft_config(config: LoraConfig, targets: list[str]) -> Any:
    rank = config.rank or 0
    return require("peft", extra="lora").LoraConfig(
        r=rank * config.adapters,
        lora_alpha=(config.alpha or rank) * config.adapters,
        lora_dropout=config.dropout,
        use_dora=config.dora,
        target_modules="|".join(map(re.escape, targets)),  # a list would be matched by its names' ends
    )


@torch.no_grad()
def fold_mixing(model: nn.Module) -> None:
    """Turn each layer's weighted mix of LoRA adapters into one plain adapter, by multiplying the weights into A."""
    for layer in adapted_layers(model).values():
        for first in layer.lora_A.values():
            if hasattr(first, "mixing"):
                first.weight.view(len(first.weight), -1).mul_(_row_weights(first)[:, None])
                first._forward_hooks.clear()
                del first.mixing


def _configure_layer(layer: Any, config: LoraConfig) -> None:
    """Give one LoRA layer the options that `peft` lacks: a frozen matrix A, or several adapters with mixing weights.

    An attention layer also gets a forward pass that doesn't modify its frozen weights.
    """
    base = layer.get_base_layer()
    if isinstance(base, nn.Embedding):  # here it is B that starts at random, and A at zero
        layer.lora_embedding_B["default"].requires_grad_(not config.freeze_a)
        return
    if isinstance(base, nn.MultiheadAttention):
        layer.__class__ = _exact_attention(layer.__class__)
    first = layer.lora_A["default"]
    first.requires_grad_(not config.freeze_a)
    if config.adapters > 1:  # the adapters are stored as one wide adapter, and each owns some rows of A
        first.mixing = nn.Parameter(torch.ones(config.adapters))
        first.register_forward_hook(_mix)


@cache
def _exact_attention(kind: type) -> type:
    """Return a subclass of `peft`'s LoRA attention layer whose forward pass doesn't modify the frozen weights.

    `peft` adds the adapter to the frozen weights and subtracts it again in every pass, so they drift by rounding.
    """

    def forward(self: Any, *inputs: Any, **options: Any) -> Any:
        base = self.base_layer
        adapted = {
            "in_proj_weight": base.in_proj_weight + self.get_delta_weight("default"),
            "out_proj.base_layer.weight": base.out_proj.weight + base.out_proj.get_delta_weight("default"),
        }
        adapted = {name: weight.to(base.in_proj_weight.dtype) for name, weight in adapted.items()}
        return torch.func.functional_call(base, adapted, inputs, options)

    return type(kind.__name__, (kind,), {"forward": forward})


def _unfuse(model: nn.Module) -> None:
    """Keep torch's transformer off its fused path for evaluation, which reads weights and never calls an adapter."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and adapted_layers(module):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer) and adapted_layers(module):
            module.activation_relu_or_gelu = 0


def _row_weights(first: Any) -> Tensor:
    return first.mixing.repeat_interleave(len(first.weight) // len(first.mixing))


def _mix(first: Any, _: object, output: Tensor) -> Tensor:
    """Weight the outputs of a layer's several LoRA adapters by their learned mixing weights, as a forward hook on A."""
    weights = _row_weights(first).to(output.dtype)
    return output * weights.view(-1, *[1] * (first.weight.ndim - 2))
