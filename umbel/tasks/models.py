"""Model files: a `state_dict` in safetensors, which plain PyTorch loads."""

from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from umbel.common.errors import UsageError
from umbel.common.model.layout import Weights, assign, find
from umbel.common.storage.state import dump_tensors
from umbel.common.wire.binary import Bytes, all_finite
from umbel.tasks.context import ModelContext


def dump_model(context: ModelContext, weights: Weights, **metadata: str) -> list[Bytes]:
    """Write `weights` into the model, and return the model's safetensors file as chunks of bytes.

    The chunks share the model's memory, so write them out before it changes. Frozen weights that are pretrained or
    under LoRA adapters are left out, and the file holds the model's fingerprint in their place.
    """
    model = context.model
    layout = context.layout
    layout.write(model, weights)
    tensors = model.state_dict(keep_vars=True)
    is_pretrained = any(getattr(context.task, key) for key in context.task.pretrained_keys)
    if layout.frozen and (is_pretrained or context.config.lora.rank):
        frozen = set(map(id, find(model, layout.frozen)))
        tensors = {name: value for name, value in tensors.items() if id(value) not in frozen}
        metadata["fingerprint"] = context.fingerprint.hex()
    # The host has its copy of the shared weights already, so a GPU's are not fetched again.
    pairs = zip(find(model, layout.shared), layout.split(weights.on_host.vector), strict=True)
    copies = {id(own): copy.to(own.dtype) for own, copy in pairs if not own.is_cpu}
    return dump_tensors({name: copies.get(id(value), value) for name, value in tensors.items()}, **metadata)


def load_model(context: ModelContext, path: Path, *, key: str) -> None:
    """Load a safetensors model file into the process's model, including personal layers that a site never sends."""
    context.layout.write(context.model, read_model(context, path, key=key))
    context.model_notes = read_notes(path)
    with safetensors.safe_open(path, "pt") as file:
        assign(
            context.model,
            context.layout.site_only,
            [file.get_tensor(slot.name) for slot in context.layout.site_only],
        )


def read_notes(path: Path) -> dict[str, str]:
    """Return the metadata of a model's file, such as a regression's standard errors, or {} if there is no file."""
    if not path.exists():
        return {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path} is not a readable safetensors file ({error}).", code="unreadable-file") from None


def read_model(context: ModelContext, path: Path, *, key: str) -> Weights:
    """Read and check the weights in a model file, or in a run folder's. Errors name the setting `key`."""
    path = path / "model.safetensors" if path.is_dir() else path
    try:
        tensors = safetensors.torch.load_file(path)
        with safetensors.safe_open(path, "pt") as file:
            fingerprint = (file.metadata() or {}).get("fingerprint")
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{key}: {path} is not a readable safetensors file ({error}).", code="unreadable-file"
        ) from None
    own = {name: value for name, value in context.model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    # Any name of a tied tensor will do.
    given = {id(own[name]): value for name, value in tensors.items() if name in own}
    layout = context.layout
    if strangers := sorted(set(tensors) - set(own)):
        raise UsageError(
            f"{key}: {path} holds {strangers[0]}, which the model lacks. Use the settings that made it.",
            code="wrong-model",
        )
    for slot in layout.shared + layout.buffers + [slot for slot in layout.frozen if id(own[slot.name]) in given]:
        value = given.get(id(own[slot.name]))
        if value is None or value.shape != slot.shape:
            raise UsageError(
                f"{key}: {path} has no {slot.name} of shape {list(slot.shape)}. Use the settings that made it.",
                code="wrong-model",
            )
    for slot in layout.frozen:
        if (value := given.get(id(own[slot.name]))) is not None and not torch.equal(
            value.to(slot.dtype), own[slot.name].cpu()
        ):
            raise UsageError(
                f"{key}: {path} has other values for {slot.name}, which is frozen and so never sent to sites.",
                code="other-frozen-weights",
            )
    if fingerprint not in (None, context.fingerprint.hex()):
        raise UsageError(
            f"{key}: {path} was trained on other frozen weights. Use the base, seed and settings that made it.",
            code="other-frozen-weights",
        )
    vector = torch.cat([given[id(own[slot.name])].reshape(-1).to(layout.dtype) for slot in layout.shared])
    if not all_finite(vector):
        raise UsageError(f"{key}: {path} holds weights that are not finite.", code="not-finite")
    return Weights(vector, [given[id(own[slot.name])].to(slot.dtype) for slot in layout.buffers]).to(context.device)
