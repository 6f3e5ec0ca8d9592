"""The `image` task: classification of benchmark images or of the user's own."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, interpolate, pad
from torch.utils.data import TensorDataset

from umbel.common.codecs import SyntheticShape
from umbel.common.errors import UsageError
from umbel.common.seeding import numpy_generator
from umbel.data.folders import Remarks, contents
from umbel.data.tables.lines import write_json_lines
from umbel.metrics.multi_label import UNKNOWN
from umbel.metrics.scores import classification_metrics, multi_label_metrics
from umbel.tasks.base import Data, Split
from umbel.tasks.image import benchmarks, checks, models
from umbel.tasks.image.benchmarks import Spec
from umbel.tasks.image.folder import FolderImages, images_below
from umbel.tasks.image.hub import HubImages
from umbel.tasks.image.keys import LABEL_KEYS, OWN_DATASETS, ImageKeys
from umbel.tasks.image.layout import EXPECTED
from umbel.tasks.image.pixels import Reading
from umbel.tasks.image.pretrained import Pretrained, head_of
from umbel.tasks.image.table import TableImages, check_unused_tables
from umbel.tasks.lora import adapted_by_default
from umbel.tasks.splits.labels import as_array

_DEFAULT_TEST_SHARE = 0.2


class ImageTask(ImageKeys):
    """Classify images, which are held as levels from 0 to 255 and normalised by public constants."""

    name: ClassVar[str] = "image"
    continuous_inputs: ClassVar[bool] = True
    fork_safe: ClassVar[bool] = True

    @property
    def headline(self) -> str:  # type: ignore[override]
        return "auroc" if self.is_multi_label else "accuracy"

    @classmethod
    def recognise(cls, path: Path) -> dict[str, Any]:
        return benchmarks.recognise(path) or {
            "dataset": "huggingface" if (path / "dataset_dict.json").exists() else "folder"
        }

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> tuple[str, ...]:
        if options.get("dataset") not in OWN_DATASETS:
            return ()
        given = ["columns"] if options["dataset"] == "huggingface" else []
        if options.get("accept") is not None:  # these decide whether a finding stops the run
            given += ["accept"] if options["accept"] else []
            given += [key for key in ("window", "background") if options.get(key) is not None]
        given += [key for key in ("test_share", "multi_label", *LABEL_KEYS) if options.get(key) is not None]
        shape = [key for key in ("size", "channels") if options.get("model") != "pretrained" or options.get(key)]
        return "classes", *shape, *given

    def resolved(self) -> Self:
        self.require_no_idle_key()
        if self.dataset not in OWN_DATASETS:
            needs_path = self.path is None and self.dataset != "digits"
            return self.model_copy(update={"path": Path("data", self.dataset).resolve()}) if needs_path else self
        if self.has_shape:
            return self
        if self.path is None and self.dataset == "folder":
            raise UsageError(
                "Set task.path, or at a server with no data task.classes, task.size and task.channels.",
                code="missing-key",
            )
        return self._with_keys_of(self._images(Remarks()))

    def build_model(self) -> nn.Module:
        if self.model == "pretrained":
            return self._pretrained.build(self._input.shape[1:], self._input.classes, head_only=bool(self.head_only))
        return models.build(self.model, self._spec.shape, self._spec.classes, hidden=self.hidden)

    def keeps_batchnorm_statistics(self) -> bool:
        return bool(self.head_only if self.freeze_batchnorm is None else self.freeze_batchnorm)

    def head(self, model: nn.Module) -> Collection[str]:
        return head_of(model) if self.is_pretrained else super().head(model)

    def beside_lora(self, model: nn.Module) -> Collection[str]:
        return head_of(model) if self.is_pretrained else ()

    def lora_targets(self, model: nn.Module) -> Collection[str]:
        if not self.is_pretrained:
            return ()
        if self.head_only:
            raise UsageError("LoRA would train more than the head. Drop lora.rank or task.head_only.", code="idle-key")
        head = head_of(model)
        return [name for name, layer in model.named_modules() if adapted_by_default(layer) and name not in head]

    def export(self, model: nn.Module, folder: Path) -> None:
        super().export(model, folder)
        if self.is_pretrained:
            labels = self.classes or [str(number) for number in range(self._spec.classes)]
            self._pretrained.write_config(folder, self._input.shape[1:], labels)

    def load(self, split: Split) -> Data | None:
        if self.dataset in OWN_DATASETS:
            images = self._images(remarks := Remarks())
            if self.is_checked and self.site_folds:  # a simulation's data was checked when its run began
                images.check()
                self._settle(remarks, telling=False)
            data = images.load(split, self._reading)
            self._settle(remarks)
        elif self.dataset == "digits":
            data = benchmarks.digits(split)
        else:
            data = benchmarks.load(self.dataset, self.split, self.folder, split, download=self.download)
        if data is None or split == "test" or not isinstance(self.providers, int):
            return data
        groups = numpy_generator("providers").permutation(len(data)) % self.providers
        return replace(data, providers=groups, random_providers=True)

    def made_up_examples(self) -> TensorDataset:
        pixels = numpy_generator("made-up").integers(256, size=(2, *self._spec.shape), dtype=np.uint8)
        labels = torch.zeros((2, self._spec.classes) if self.is_multi_label else (2,), dtype=torch.long)
        return TensorDataset(torch.from_numpy(pixels).to(self._reading.dtype), labels)

    def batch(self, examples: Any, indices: Tensor, *, training: bool) -> tuple[Tensor, Tensor]:
        pixels, labels = super().batch(examples, indices, training=training)
        if training and self.augment:
            pixels = _shift_and_mirror(pixels)
        return self._as_input(pixels), labels

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        logits, labels = model(batch[0]), batch[1]
        if not self.is_multi_label:
            return cross_entropy(logits, labels)
        # An unknown label adds nothing. It stays in the divisor, so that no example's weight depends on another's.
        losses = binary_cross_entropy_with_logits(logits.float(), (labels == 1).float(), reduction="none")
        return (losses * (labels != UNKNOWN)).mean()

    def stackable(self) -> bool:
        return not self.augment and type(self).loss is ImageTask.loss and type(self).batch is ImageTask.batch

    def logits(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return model(batch[0])

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        logits, labels = zip(*((model(batch[0]), batch[1]) for batch, _ in batches), strict=True)
        if self.is_multi_label:
            return multi_label_metrics(torch.cat(logits), torch.cat(labels), self.classes or ())
        return classification_metrics(torch.cat(logits), torch.cat(labels))

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        remarks = Remarks()
        paths = list(images_below(source, remarks))
        if not paths:
            raise UsageError(f"{source} is no image, and holds none.", code="no-data")
        device = next(model.parameters()).device
        lines = []
        for path in paths:
            pixels = self._as_input(self._reading.read(path, remarks)[None])
            lines.append({"image": str(path), **self._prediction(model(pixels.to(device))[0].float())})
        self._settle(remarks)
        yield write_json_lines(out / "classes.jsonl", lines)

    def synthetic_shape(self) -> SyntheticShape:
        return SyntheticShape(self._input.shape, self._input.classes)

    @classmethod
    def takes_accept(cls, options: Mapping[str, Any]) -> bool:
        return options.get("dataset") in OWN_DATASETS or "label_columns" in options

    def for_new_run(self) -> Self:
        if self.dataset not in OWN_DATASETS:
            return self
        self.require_no_idle_key()
        task = self.model_copy(update={"accept": self.accept or ()})
        remarks = Remarks()
        classes = self.classes
        if images := task._images_if_any(remarks):
            if type(images) is FolderImages and not (self.classes or self.layout):
                check_unused_tables(self.folder, images.entries, remarks)
            images.check()
            task = task._with_keys_of(images)
            classes = images.classes()
        if task.is_multi_label:
            classes = None
        else:
            checks.check_classes(task.classes or (), remarks)
        task._settle(remarks, telling=False)
        # One hospital may have only healthy patients, but a whole study can't.
        if classes and min(len(classes), len(task.classes or ())) < 2 and not self.site_folds:
            raise UsageError(
                f"All the training images have one class, {classes[0]!r}, so any model would score perfectly. "
                f"{task.layout_advice()}".strip(),
                code="one-class",
            )
        return task

    def for_simulation(self) -> Self:
        if self.dataset != "folder":
            return self
        task = self
        if self.test_share is None and self._files(Remarks()).needs_test_share():
            task = self.model_copy(update={"test_share": _DEFAULT_TEST_SHARE})
        if task.test_share and not self.site_folds:
            task._files(remarks := Remarks()).check_drawn_split()
            task._settle(remarks, telling=False)
        return task

    def folded_test_share(self) -> float:
        return self.test_share or 0.0

    def layout_advice(self) -> str:
        if self.dataset != "folder" or self.path is None or self.labels_path:
            return ""
        return f"{EXPECTED} {contents(self.folder)}"

    def class_members(self, data: Data) -> Mapping[str, NDArray[np.bool_]]:
        if self.is_multi_label:
            columns = as_array(data.labels).reshape(len(data), self._spec.classes).T
            return dict(zip(self.classes or (), columns == 1, strict=True))
        return {name: as_array(data.labels) == number for number, name in enumerate(self.classes or ())}

    def positive_class_name(self) -> str:
        return self.classes[1] if self.classes and len(self.classes) == 2 and not self.is_multi_label else ""

    def example_thumbnail(self, example: Any) -> Image.Image | None:
        if self.dataset not in OWN_DATASETS:
            return None
        return Image.fromarray(example[0].expand(3, -1, -1).permute(1, 2, 0).to(torch.uint8).numpy())

    def _prediction(self, logits: Tensor) -> dict[str, Any]:
        if self.is_multi_label:
            pairs = zip(self.classes or (), logits.sigmoid().tolist(), strict=True)
            return {"probabilities": {name: round(probability, 6) for name, probability in pairs}}
        confidence, label = logits.softmax(0).max(0)
        name = self.classes[int(label)] if self.classes else int(label)
        return {"class": name, "confidence": round(float(confidence), 4)}

    def _images_if_any(self, remarks: Remarks) -> FolderImages | HubImages | None:
        """Return the user's images, or None at a server that has none. `resolved` or `load` reports bad data."""
        with contextlib.suppress(UsageError):
            return self._images(remarks) if self.path or not self.has_shape else None
        return None

    def _images(self, remarks: Remarks) -> FolderImages | HubImages:
        return HubImages(self) if self.dataset == "huggingface" else self._files(remarks)

    def _files(self, remarks: Remarks) -> FolderImages:
        return (TableImages if self.labels_path or self.label_columns else FolderImages)(self, remarks)

    def _with_keys_of(self, images: FolderImages | HubImages) -> Self:
        """Return a copy of the task with unset settings, such as `classes`, inferred from the training images."""
        found = {"classes": images.classes(), **images.found_keys()}
        if self.is_pretrained:
            del found["size"], found["channels"]
        return self.model_copy(update={key: value for key, value in found.items() if getattr(self, key) is None})

    def _settle(self, remarks: Remarks, *, telling: bool = True) -> None:
        """Raise for the findings that stop a checked run, and if `telling` log the others."""
        remarks.settle(checks.STOPPING, self.accept, telling=telling)

    @property
    def _reading(self) -> Reading:
        return Reading(self._spec.shape, self.window, self.background, one_scale=self.is_checked)

    @cached_property
    def _pretrained(self) -> Pretrained:
        if (source := self.pretrained_path or self.pretrained) is None:
            raise UsageError("Set task.pretrained, or task.pretrained_path to the model's folder.", code="missing-key")
        return Pretrained(source, key="task.pretrained_path" if self.pretrained_path else "task.pretrained")

    @cached_property
    def _spec(self) -> Spec:
        """The images as they are held."""
        if self.dataset not in OWN_DATASETS:
            return benchmarks.spec(self.dataset, self.split)
        if not (self.classes and self.has_shape):
            raise UsageError(
                "Your own images need task.classes, task.size and task.channels. Set them.", code="missing-key"
            )
        channels = self.channels or self._pretrained.shape[0]
        return Spec((channels, *(self.size or self._pretrained.shape[1:])), len(self.classes), (0.5,), (0.25,))

    @cached_property
    def _input(self) -> Spec:
        """The images as the model takes them."""
        if not self.is_pretrained:
            return self._spec
        own = self._pretrained
        return Spec((own.shape[0], *(self.size or own.shape[1:])), self._spec.classes, own.mean, own.std)

    @cached_property
    def _normalisation(self) -> tuple[Tensor, Tensor]:
        mean, deviation = (255 * torch.tensor(values).view(-1, 1, 1) for values in (self._input.mean, self._input.std))
        return mean, 1 / deviation

    def _as_input(self, pixels: Tensor) -> Tensor:
        """Normalise a batch of levels, and give it a pretrained model's size and channels. `pixels` may be changed."""
        levels = pixels.float()
        if (shape := self._input.shape) != self._spec.shape:
            levels = interpolate(levels, shape[1:], mode="bilinear", antialias=True).expand(-1, *shape).clone()
        mean, scale = self._normalisation
        return levels.sub_(mean).mul_(scale)


def _shift_and_mirror(pixels: Tensor) -> Tensor:
    """Shift each image of a batch at random by up to an eighth of its side, and mirror about half of them."""
    count, _, height, width = pixels.shape
    margin = max(1, min(height, width) // 8)
    rows = torch.randint(2 * margin + 1, (count, 1)) + torch.arange(height)
    columns = torch.randint(2 * margin + 1, (count, 1)) + torch.arange(width)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns, columns.flip(1))
    padded = pad(pixels, (margin,) * 4)
    picked = padded[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]]
    return picked.permute(0, 3, 1, 2).contiguous()
