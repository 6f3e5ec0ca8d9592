"""Checks that refuse a model which federated training can't handle, with an error that names the tensor or layer."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from umbel.common.errors import Unsupported
from umbel.common.model.batchnorm import batchnorm_layers
from umbel.common.model.buffers import unchanged
from umbel.common.model.layout import Layout, find, is_extra_state, resolve
from umbel.common.model.transfers import map_joined

RUN_ONCE = "Run the model once on a made-up input in build_model"


def require_plain_tensors(model: nn.Module) -> None:
    """Refuse a model with lazy, meta, sparse or quantised tensors, or whose `state_dict` hides a trained weight.

    Only the dense tensors of the `state_dict` travel between the sites and the server.
    """
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise Unsupported(f"{name} is lazy, so it has no shape yet. {RUN_ONCE}.", code="lazy-tensor")
        if tensor.is_meta:
            raise Unsupported(
                f"{name} is on the meta device, so it has no values. Build the model on the CPU.", code="meta-tensor"
            )
    saved = {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    for name, tensor in saved.items():
        if tensor.layout != torch.strided:
            raise Unsupported(
                f"{name} is sparse. Make it dense, or if it never changes register it with persistent=False.",
                code="sparse-tensor",
            )
        if tensor.is_quantized or not (is_extra_state(name) or _holds(model, name)):
            raise Unsupported(
                f"The model's state_dict has {name}, which is no plain parameter or buffer of it. Remove the hook or "
                "the quantisation that makes it, and apply that to the exported model.",
                code="unplain-state-dict",
            )
    named = {id(tensor) for name, tensor in saved.items() if is_extra_state(name) or resolve(model, name) is tensor}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and id(parameter) not in named:
            raise Unsupported(
                f"{name} trains, and the model's state_dict leaves it out or copies it, so it would never reach the "
                "server. Remove the hook or the state_dict method that does so.",
                code="hidden-parameter",
            )


def require_same_shapes(model: nn.Module, layout: Layout) -> None:
    """Refuse a model whose buffers have been resized by training."""
    slots = [*layout.buffers, *layout.site_only_buffers]
    for slot, buffer in zip(slots, find(model, slots), strict=True):
        if buffer is None or buffer.shape != slot.shape:
            raise Unsupported(
                f"Training changes the shape of the buffer {slot.name}, so sites can't agree on it. {RUN_ONCE} if "
                "that settles the shape, or register it with persistent=False if it is a cache.",
                code="buffer-resized",
            )


def require_finite_buffer_starts(layout: Layout, before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
    """Refuse a buffer that starts as NaN or infinity and that training fills in, as a quantisation observer's does.

    The server averages the sites' changes to each buffer, and such a change is not a number.
    """
    usable = map_joined(lambda old, new: old.isfinite() | unchanged(new, old), before, after)
    if not usable or torch.cat([mask.reshape(-1) for mask in usable]).all():  # one wait on a GPU, for all buffers
        return
    for slot, mask in zip(layout.buffers, usable, strict=True):
        if not mask.all():
            raise Unsupported(
                f"The buffer {slot.name} starts as NaN or infinity and training changes it, so the sites' changes "
                f"can't be averaged. {RUN_ONCE}, give the buffer a finite first value, or list it in Task.site_only.",
                code="buffer-starts-non-finite",
            )


def _holds(model: nn.Module, name: str) -> bool:
    try:
        return isinstance(resolve(model, name), Tensor)
    except AttributeError:
        return False


def require_separate_examples(model: nn.Module) -> None:
    """Refuse a layer that can't work on one example at a time, as example-level privacy needs."""
    for name, layer in batchnorm_layers(model).items():
        if layer.running_mean is None:
            raise Unsupported(
                f"The model's BatchNorm layer {name!r} always mixes a batch's examples, which example-level privacy "
                "forbids. Set privacy.batchnorm=groupnorm.",
                code="batchnorm-mixes-examples",
            )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise Unsupported(
                f"The model's layer {name!r} rescales the rows that an example reads, past the clipping and noise of "
                "example-level privacy. Build it without max_norm.",
                code="layer-rescales-rows",
            )
