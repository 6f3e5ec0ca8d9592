"""VT5 (Tito et al. 2023): a T5 that also reads where each word is, and what the page looks like."""

import math
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, layer_norm

from umbel.common.storage.files import write_atomic
from umbel.common.storage.state import dump_tensors
from umbel.data.images import WHITE, read_pages
from umbel.tasks.docvqa.questions import GRID, PageImage

INPUTS_FILE = "inputs.safetensors"
_OCTAVES = 8


class VT5(nn.Module):
    """T5 with added inputs for word boxes and the page's image. Their weights start at zero, to keep what T5 knows."""

    def __init__(self, t5: Any, *, layout: bool, vision: Any, pixels: Any, patches: int) -> None:
        """Wrap the pretrained `t5`, adding an input for word boxes if `layout` is set.

        `vision` is an image encoder, which is frozen, or None, and `pixels` is its image processor. The encoder's
        features are pooled to a grid of at most `patches` by `patches` regions.
        """
        super().__init__()
        self.t5 = t5
        self.vision = vision
        self._pixels = pixels
        self._patches = patches
        self.inputs = nn.ModuleDict()
        if layout:  # sinusoidal features: nearby boxes look alike, and there are few weights to send or to noise
            self.inputs["layout"] = nn.Linear(4 * 2 * _OCTAVES, t5.config.d_model, bias=False)
        if vision is not None:
            vision.requires_grad_(False).eval()
            self.inputs["image"] = nn.Linear(vision.config.hidden_size, t5.config.d_model, bias=False)
        for parameter in self.inputs.parameters():
            nn.init.zeros_(parameter)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.vision is not None:
            self.vision.eval()
        return self

    def forward(self, tokens: Tensor, boxes: Tensor, mask: Tensor, features: Tensor | None, labels: Tensor) -> Tensor:
        """Return the logits for each token of the answer in `labels`, given the answer's earlier tokens."""
        previous = self.t5.prepare_decoder_input_ids_from_labels(labels)
        return self.t5(**self.embed(tokens, boxes, mask, features), decoder_input_ids=previous, use_cache=False).logits

    def embed(self, tokens: Tensor, boxes: Tensor, mask: Tensor, features: Tensor | None) -> dict[str, Tensor]:
        table = self.t5.get_input_embeddings()
        embedded = table(tokens)
        if "layout" in self.inputs:
            angles = (boxes[..., None] * (math.pi / GRID * 2 ** torch.arange(_OCTAVES, device=boxes.device))).flatten(2)
            waves = torch.cat([angles.sin(), angles.cos()], dim=2) * boxes.any(dim=2, keepdim=True)
            embedded = embedded + self.inputs["layout"](waves)
        if features is not None:
            # Patches start as the padding token. T5 normalises its inputs, so from zero the first step would be huge.
            seen = table.weight[self.t5.config.pad_token_id] + self.inputs["image"](features)
            embedded = torch.cat([embedded, seen], dim=1)
            mask = torch.cat([mask, mask.new_ones(seen.shape[:2])], dim=1)
            # Each row's patches go straight after its words, or their distance would depend on the batch.
            order = mask.argsort(dim=1, descending=True, stable=True)
            embedded = embedded.take_along_dim(order[..., None], dim=1)
            mask = mask.gather(1, order)
        return {"inputs_embeds": embedded, "attention_mask": mask}

    def answer(self, inputs: dict[str, Tensor], *, most: int) -> tuple[Tensor, Tensor]:
        """Decode embedded questions greedily, and return the answers' tokens and the probability of each answer."""
        options = {"max_new_tokens": most, "do_sample": False, "num_beams": 1, "output_scores": True}
        out = self.t5.generate(**inputs, **options, return_dict_in_generate=True)
        tokens = out.sequences[:, 1:]
        log_probabilities = torch.stack([scores.float().log_softmax(1).amax(1) for scores in out.scores], dim=1)
        ends = tokens == self.t5.config.eos_token_id
        return tokens, log_probabilities.masked_fill(ends.cumsum(1) - ends.long() > 0, 0).sum(1).exp()

    def features(self, images: list[PageImage]) -> Tensor:
        """Return the frozen image encoder's features for each page. Each page is encoded once and then cached."""
        device = next(self.vision.parameters()).device
        for image in images:
            if image.features is None:  # one page at a time, so that rounding doesn't depend on the batch
                with torch.no_grad(), torch.autocast(device.type, enabled=False):
                    image.features = image.spill.put(self._encode_page(image.path, device).half().cpu().numpy())
        return torch.from_numpy(np.stack([p.features[:] for p in images if p.features])).to(device).float()

    def save(self, folder: Path) -> None:
        self.t5.save_pretrained(folder)
        write_atomic(folder / INPUTS_FILE, dump_tensors(self.inputs.state_dict()))
        if self.vision is not None:
            self.vision.save_pretrained(folder / "vision")
            self._pixels.save_pretrained(folder / "vision")

    def load_inputs(self, folder: Path) -> None:
        self.inputs.load_state_dict(safetensors.torch.load_file(folder / INPUTS_FILE), strict=False)

    def _encode_page(self, path: Path, device: torch.device) -> Tensor:
        """Run the image encoder on a whole page, uncropped, and average its features over a grid of regions."""
        page = next(read_pages(path))
        if page.values.dtype != np.uint8:  # a page's brightest value is its paper
            page = page._replace(values=np.nan_to_num(page.values * (WHITE / max(np.nanmax(page.values), 1e-30))))
        levels = np.rint(page.over(WHITE)).clip(0, WHITE).astype(np.uint8)
        image = Image.fromarray(np.broadcast_to(levels, (*levels.shape[:2], 3)))
        small = np.array(image.resize((224, 224), Image.Resampling.BILINEAR))
        mean = torch.tensor(self._pixels.image_mean)
        deviation = torch.tensor(self._pixels.image_std)
        pixels = (torch.from_numpy(small) / 255 - mean) / deviation
        states = self.vision(pixel_values=pixels.permute(2, 0, 1)[None].to(device)).last_hidden_state[0]
        side = 224 // self.vision.config.patch_size
        regions = adaptive_avg_pool2d(states[-(side**2) :].T.reshape(-1, side, side), min(side, self._patches))
        return layer_norm(regions.flatten(1).T, states.shape[1:])
