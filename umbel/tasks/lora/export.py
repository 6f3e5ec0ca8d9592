"""Exporting LoRA adapters: saving them in `peft`'s format, or merging them into their layers."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from umbel.common.config.extras import require
from umbel.common.config.schema import LoraConfig
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.tasks.lora.adapters import adapted_layers, fold_mixing, peft_config
from umbel.tasks.lora.published import Base
from umbel.tasks.lora.targets import ADAPTABLE, CONVOLUTIONS, adapted_by_default
from umbel.tasks.pretrained import is_from_transformers


def save_adapter(model: nn.Module, config: LoraConfig, folder: Path, *, base: Base) -> None:
    """Write the model's adapters for `base` into `folder`, as `peft` reads them."""
    fold_mixing(model)
    tensors = require("peft", extra="lora").get_peft_model_state_dict(model, save_embedding_layers=False)
    settings = peft_config(config, list(_outermost(model)))
    for name in base.replaced:
        tensors |= model.get_submodule(name).state_dict(prefix=f"{name}.")
    settings.modules_to_save = list(base.replaced) or None
    origin = None
    if is_from_transformers(model):
        settings.base_model_name_or_path = base.source
        settings.task_type = base.task_type or _task_type(model)
        origin = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    settings.save_pretrained(str(folder), auto_mapping_dict=None if settings.task_type else origin)
    named = {f"base_model.model.{name}": tensor.cpu().contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def save_hub_card(folder: Path, base: Base, card: bytes) -> None:
    """Write the model card into an adapter's folder, under the name and with the header that the hub reads."""
    # The hub takes only its own names for a base model.
    named_base = "" if Path(base.source).is_absolute() else f"base_model: {json.dumps(base.source)}\n"
    write_atomic(folder / "README.md", f"---\n{named_base}library_name: peft\n---\n\n".encode() + card)


def remove_adapters(model: nn.Module, *, merge: bool) -> None:
    """Replace each adapted layer by its original layer. With `merge`, add the adapter into its weight first."""
    fold_mixing(model)
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for name, layer in _outermost(model).items():
        if merge and (reason := _why_no_merge(layer, uses)):
            raise UsageError(
                f"The weight of {name} {reason}, so no adapter can be merged into it. Drop --merged.",
                code="adapter-cannot-merge",
            )
        if isinstance(layer.get_base_layer(), nn.MultiheadAttention):
            layer.unload_and_optionally_merge_module(merge, safe_merge=False, adapter_names=None)
        elif merge:
            layer.merge()
        model.set_submodule(name, layer.get_base_layer())


def _why_no_merge(layer: Any, uses: Counter[int]) -> str:
    base = layer.get_base_layer()
    weight = base.in_proj_weight if isinstance(base, nn.MultiheadAttention) else base.weight
    plain = adapted_by_default(base) or type(base).forward in [kind.forward for kind in ADAPTABLE]
    convolution = isinstance(base, CONVOLUTIONS)
    reasons = {
        "is computed from others, as in weight norm or pruning": not isinstance(weight, nn.Parameter),
        "is tied to another": uses[id(weight)] > 1,
        "is used by a forward method of its own": not plain,
        "is in groups": convolution and base.groups > 1,
        "has another padding or dilation than its adapter": convolution
        and _geometry(base) != _geometry(layer.lora_A["default"]),
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


def _geometry(convolution: Any) -> tuple[Any, ...]:
    return convolution.stride, convolution.padding, convolution.dilation, convolution.padding_mode


def _task_type(model: Any) -> str | None:
    """Return the `task_type` for a `peft` adapter's config if the model generates text, and otherwise None.

    Any other task type would make `peft` expect an output head in the adapter's file.
    """
    if not model.can_generate():
        return None
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def _outermost(model: nn.Module) -> dict[str, Any]:
    """Return the layers with LoRA adapters by name, except the output projections nested in attention layers."""
    return {name: layer for name, layer in adapted_layers(model).items() if not name.endswith(".base_layer.out_proj")}
