"""Pretrained classifiers of the `timm` library, from Hugging Face's hub or from a folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from umbel.common.config.extras import require
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic

_FILES = ("config.json", "model.safetensors")  # timm would unpickle weights in any other format
_OF_THE_OLD_HEAD = ("num_classes", "label_names", "label_descriptions", "label_offset")
_OF_THE_OLD_SIZE = ("test_input_size", "test_crop_pct", "pool_size")


class Pretrained:
    """A published classifier, with the input that it was trained on.

    Args:
        source: A name on the hub, such as "timm/resnet18.a1_in1k", or a folder with the files of such a model.
        key: The setting that an error names.

    Attributes:
        shape: The channels, height and width of the model's own input.
        mean: What is subtracted from each channel, for pixels between 0 and 1.
        std: What each channel is then divided by.
    """

    def __init__(self, source: str | Path, *, key: str) -> None:
        self._timm = require("timm", extra="timm")
        self._name = f"{key}: {source}"
        try:
            self._folder = Path(source) if isinstance(source, Path) or Path(source).is_dir() else _fetched(source)
            (self._folder / _FILES[1]).stat()
            self._config = json.loads((self._folder / _FILES[0]).read_bytes())
            self._input = self._config.get("pretrained_cfg", self._config)
            channels, height, width = self._input["input_size"]
            self.shape: tuple[int, int, int] = channels, height, width
            self.mean: tuple[float, ...] = tuple(self._input["mean"])
            self.std: tuple[float, ...] = tuple(self._input["std"])
        except Exception as error:  # the hub's client has errors of its own
            raise self._unreadable(error) from None

    def build(self, size: Sequence[int], outputs: int, *, head_only: bool) -> nn.Module:
        """Return the model for images of this `size`, with a new head. `head_only` freezes all else."""
        try:
            # With its old head the model loads strictly, so that no missing weight stays random unnoticed.
            model = self._timm.create_model(f"local-dir:{self._folder}", pretrained=True, **self._arguments(size))
        except Exception as error:  # each architecture has checks of its own
            raise self._unreadable(error) from None
        model.reset_classifier(outputs)
        if head_only:
            model.requires_grad_(False)
            for name in head_of(model):
                model.get_submodule(name).requires_grad_(True)
        return model.to(memory_format=torch.channels_last)

    def write_config(self, folder: Path, size: Sequence[int], labels: Sequence[str]) -> None:
        """Write the config.json with which `timm` builds the trained model, and resizes images as the run did."""
        resizing = {"interpolation": "bilinear", "crop_pct": 1.0, "crop_mode": "squash"}
        kept = {key: value for key, value in self._input.items() if key not in (*_OF_THE_OLD_HEAD, *_OF_THE_OLD_SIZE)}
        arguments = {key: value for key, value in self._config.get("model_args", {}).items() if key != "num_classes"}
        config = {
            "architecture": self._config["architecture"],
            "num_classes": len(labels),
            "label_names": list(labels),
            "model_args": arguments | self._arguments(size),
            "pretrained_cfg": kept | resizing | {"input_size": [self.shape[0], *size], "custom_load": False},
        }
        write_atomic(folder / _FILES[0], json.dumps(config, indent=2).encode())

    def _arguments(self, size: Sequence[int]) -> dict[str, Any]:
        """Return the size for a model that is built for one, as a vision transformer is."""
        return {"img_size": tuple(size)} if self._input.get("fixed_input_size") else {}

    def _unreadable(self, error: Exception) -> UsageError:
        reason = repr(error) if isinstance(error, KeyError) else str(error).partition("\n")[0]
        return UsageError(
            f"{self._name} can't be loaded ({reason}). Give the name of a timm model, such as timm/resnet18.a1_in1k, "
            f"or a folder with its {' and '.join(_FILES)}.",
            code="unreadable-file",
        )


def head_of(model: Any) -> list[str]:
    """Return the names of a `timm` model's output layers. A distilled model has two."""
    heads = model.get_classifier()
    heads = heads if isinstance(heads, tuple) else (heads,)
    return [name for name, module in model.named_modules() if module in heads]


def _fetched(name: str) -> Path:
    """Return the folder with a model of the hub. A local copy is taken without asking the hub."""
    hub = require("huggingface_hub", extra="timm")
    repository = name if "/" in name else f"timm/{name}"
    cached = [hub.try_to_load_from_cache(repository, file) for file in _FILES]
    if all(isinstance(path, str) for path in cached):
        return Path(cached[0]).parent
    return Path(hub.snapshot_download(repository, allow_patterns=list(_FILES)))
