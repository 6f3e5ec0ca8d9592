"""Adapting SAM (Kirillov et al. 2023) to segment without prompts, at any input size, with one mask token per class."""

import copy
import re
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from umbel.common.errors import UsageError

Tuned = Literal["all", "attention", "decoder", "output", "none"]
PATCH = 16

_TUNED = {
    "all": "",
    "attention": r".*attn",
    "decoder": r"mask_decoder\.",
    "output": r"mask_decoder\.(mask_tokens|upscale_|output_hypernetworks)",
    "none": "$",
}
# The parameters that never train: with no prompts, and with SAM's single-mask output unused, they get no gradient.
_UNUSED = r"shared_image|prompt_encoder\.(?!no_mask)|mask_decoder\.(iou_prediction|output_hypernetworks_mlps\.0\.)"
_MEAN = (0.485, 0.456, 0.406)
_DEVIATION = (0.229, 0.224, 0.225)


def fitted(pretrained: Any, *, size: int, classes: int, channels: int = 3) -> nn.Module:
    """Return a `SamModel` with the weights of `pretrained`, adapted to the input `size` and the number of `classes`.

    Called with `multimask_output`, the model returns the background's mask and then one per class. With other than
    three `channels`, the input channels take the red, green and blue filters in turn.
    """
    config = copy.deepcopy(pretrained.config)
    grid = size // PATCH
    vision = config.vision_config
    prompts = config.prompt_encoder_config
    if vision.patch_size != PATCH:
        raise UsageError(
            f"task.pretrained has patches of {vision.patch_size} pixels, and SAM's have {PATCH}.", code="wrong-model"
        )
    vision.num_channels = channels
    vision.image_size = prompts.image_size = size
    vision.window_size = min(vision.window_size, grid)  # more would be padding
    prompts.image_embedding_size = grid
    known = config.mask_decoder_config.num_multimask_outputs
    config.mask_decoder_config.num_multimask_outputs = classes + 1
    with torch.device("meta"):
        model = type(pretrained)(config)
    old = pretrained.state_dict()
    new = {}
    tokens = [0, *(1 + index % known for index in range(classes + 1))]  # the pretrained token that each starts as
    for name, wanted in model.state_dict().items():
        if match := re.fullmatch(r"(.*hypernetworks_mlps\.)(\d+)(.*)", name):
            new[name] = old[f"{match[1]}{tokens[int(match[2])]}{match[3]}"].clone()
        elif re.search(r"mask_tokens|iou_prediction_head\.proj_out", name):
            new[name] = old[name][tokens]
        elif old[name].shape == wanted.shape:
            new[name] = old[name]
        elif name.endswith("patch_embed.projection.weight"):
            new[name] = old[name][:, [each % 3 for each in range(channels)]] * (3 / channels)
        else:
            new[name] = _resized(name, old[name], wanted.shape, vision.global_attn_indexes)
    model.load_state_dict(new, assign=True)
    model.tie_weights()
    return model


def tune(model: nn.Module, tuned: Tuned, *, widened: bool = False) -> None:
    """Freeze all of SAM's parameters but the part to fine-tune, which `tuned` names, such as "decoder".

    If the input was `widened` to several modalities, the patch embedding trains too, so as to tell them apart.
    """
    for name, parameter in model.named_parameters():
        chosen = bool(re.match(_TUNED[tuned], name)) or (widened and "patch_embed" in name)
        parameter.requires_grad_(chosen and not re.match(_UNUSED, name))


def class_scores(model: nn.Module, pixels: Tensor, size: tuple[int, ...]) -> Tensor:
    """Run SAM on slices with values from 0 to 1, and return the class logits resized to `size` (height, width)."""
    colours = [each % 3 for each in range(pixels.shape[1])]
    mean, deviation = (pixels.new_tensor(values)[colours].view(-1, 1, 1) for values in (_MEAN, _DEVIATION))
    masks = model(pixel_values=(pixels - mean) / deviation, multimask_output=True).pred_masks[:, 0]
    return interpolate(masks.float(), size, mode="bilinear")


def _resized(name: str, tensor: Tensor, shape: torch.Size, global_layers: list[int]) -> Tensor:
    """Resize one of SAM's tables of position embeddings to `shape`, for another input size.

    The interpolation is in float64, so that different machines round to the same frozen weights.
    """
    if name.endswith("pos_embed"):
        grid = interpolate(tensor.double().permute(0, 3, 1, 2), shape[1:3], mode="bilinear")
        return grid.permute(0, 2, 3, 1).float().contiguous()
    if int(name.split(".")[2]) in global_layers:
        return interpolate(tensor.double().T[None], shape[0], mode="linear")[0].T.float().contiguous()
    surplus = (len(tensor) - shape[0]) // 2  # a smaller window needs only the shorter distances
    return pad(tensor, (0, 0, -surplus, -surplus))
