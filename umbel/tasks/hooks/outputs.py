"""The hooks with which a task turns a trained model into files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from PIL import Image
from torch import Tensor, nn

from umbel.common.config.catalog import Plugin
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.common.storage.state import dump_tensors
from umbel.tasks.pretrained import is_from_transformers, tokenizer_of


class OutputHooks(Plugin):
    """Defines what `umbel predict` and `umbel export` write for a task, and the images in a run's folder."""

    def overlays(self, model: nn.Module, examples: Any) -> Mapping[str, Image.Image]:
        """Return a few named images of the model's predictions, which are saved in the run's folder when it ends.

        Args:
            model: The trained model.
            examples: The test examples.
        """
        return {}

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterable[Path]:
        """Apply the model to new inputs for `umbel predict`, and return the files written.

        Args:
            model: The trained model.
            source: The file or folder of inputs that the user gave.
            out: An empty folder to write into.
        """
        raise UsageError(
            f"{type(self).__name__} has no predict method. Write one, or use `umbel export`.", code="missing-method"
        )

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write the model for `umbel export`: by default its `state_dict`, as `model.safetensors`.

        Args:
            model: The trained model. Any LoRA adapters have been merged or removed.
            folder: The folder to write into.
        """
        tensors = model.state_dict()
        if others := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
            raise UsageError(
                f"The model's {others[0]} is no tensor, so safetensors can't hold it. Return a tensor from "
                f"get_extra_state, or write {type(self).__name__}.export with torch.save.",
                code="export-not-tensor",
            )
        write_atomic(folder / "model.safetensors", dump_tensors(tensors))
        if is_from_transformers(model):
            pretrained = cast(Any, model)
            pretrained.config.save_pretrained(folder)
            if pretrained.can_generate():
                pretrained.generation_config.save_pretrained(folder)
        self.export_tokenizer(model, folder)

    def export_tokenizer(self, model: nn.Module, folder: Path) -> None:
        """Write the tokenizer and its chat template beside an exported model or adapter.

        By default that is the one that was published with a `transformers` model. Write this if the task changes it.

        Args:
            model: The trained model.
            folder: The folder to write into.
        """
        if (tokenizer := tokenizer_of(model)) is not None:
            tokenizer.save_pretrained(folder)

    def published_base(self) -> str:
        """Return the hub name or folder from which `transformers` loads exactly the model of `build_model`, or "".

        An export of LoRA adapters then refers to that model, in place of holding a copy of it.
        """
        return ""
