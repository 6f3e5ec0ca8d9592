"""The `image` task: classification of benchmark images or of the user's own."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.utils.data import TensorDataset

from umbel.common.codecs import SyntheticShape
from umbel.common.errors import UsageError
from umbel.common.findings import settle
from umbel.common.seeding import numpy_generator
from umbel.data.folders import Remarks, contents
from umbel.data.tables.lines import write_json_lines
from umbel.metrics.scores import classification_metrics
from umbel.tasks.base import Data, Split
from umbel.tasks.image import benchmarks, checks, models
from umbel.tasks.image.benchmarks import Spec
from umbel.tasks.image.folder import FolderImages, images_below
from umbel.tasks.image.hub import HubImages
from umbel.tasks.image.keys import ImageKeys
from umbel.tasks.image.layout import EXPECTED
from umbel.tasks.image.pixels import Reading
from umbel.tasks.labels import as_array

_FOLDER_KEYS = ("classes", "size", "channels", "window", "background", "test_share", "layout")
_USER_DATASETS = ("folder", "huggingface")
_DEFAULT_TEST_SHARE = 0.2


class ImageTask(ImageKeys):
    """Classify images, which are held as levels from 0 to 255 and normalised by public constants."""

    name: ClassVar[str] = "image"
    headline: ClassVar[str] = "accuracy"
    continuous_inputs: ClassVar[bool] = True
    fork_safe: ClassVar[bool] = True

    @classmethod
    def recognise(cls, path: Path) -> dict[str, Any]:
        return benchmarks.recognise(path) or {
            "dataset": "huggingface" if (path / "dataset_dict.json").exists() else "folder"
        }

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> tuple[str, ...]:
        if options.get("dataset") not in _USER_DATASETS:
            return ()
        given = ["columns"] if options["dataset"] == "huggingface" else []
        if options.get("accept") is not None:  # these decide whether a finding stops the run
            given += ["accept"] if options["accept"] else []
            given += [key for key in ("window", "background") if options.get(key) is not None]
        if options.get("test_share") is not None:
            given.append("test_share")
        return "classes", "size", "channels", *given

    def resolved(self) -> Self:
        if (self.repository or self.columns) and self.dataset != "huggingface":
            raise UsageError(
                "task.repository and task.columns need task.dataset=huggingface. Set it, or drop them.", code="idle-key"
            )
        if self.dataset == "huggingface":
            if given := [key for key in (*self.reading_keys, "layout") if getattr(self, key) is not None]:
                raise UsageError(f"task.{given[0]} applies only to a folder of images. Drop it.", code="idle-key")
        elif self.dataset != "folder":
            if given := [key for key in _FOLDER_KEYS if getattr(self, key) is not None]:
                raise UsageError(
                    f"task.{given[0]} applies only to your own images. Set task.dataset=folder.", code="idle-key"
                )
            needs_path = self.path is None and self.dataset != "digits"
            return self.model_copy(update={"path": Path("data", self.dataset).resolve()}) if needs_path else self
        if self.classes and self.size and self.channels:
            return self
        if self.path is None and self.dataset == "folder":
            raise UsageError(
                "Set task.path, or at a server with no data task.classes, task.size and task.channels.",
                code="missing-key",
            )
        return self._with_keys_of(self._images(Remarks()))

    def build_model(self) -> nn.Module:
        return models.build(self.model, self._spec.shape, self._spec.classes, hidden=self.hidden)

    def load(self, split: Split) -> Data | None:
        if self.dataset in _USER_DATASETS:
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
        return TensorDataset(torch.from_numpy(pixels).to(self._reading.dtype), torch.zeros(2, dtype=torch.long))

    def batch(self, examples: Any, indices: Tensor, *, training: bool) -> tuple[Tensor, Tensor]:
        pixels, labels = super().batch(examples, indices, training=training)
        if training and self.augment:
            pixels = _shift_and_mirror(pixels)
        mean, scale = self._normalisation
        return pixels.float().sub_(mean).mul_(scale), labels

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return cross_entropy(model(batch[0]), batch[1])

    def stackable(self) -> bool:
        return not self.augment and type(self).loss is ImageTask.loss and type(self).batch is ImageTask.batch

    def logits(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return model(batch[0])

    def evaluate(self, model: nn.Module, batches: Iterable[tuple[Any, int]]) -> dict[str, float]:
        logits, labels = zip(*((model(batch[0]), batch[1]) for batch, _ in batches), strict=True)
        return classification_metrics(torch.cat(logits), torch.cat(labels))

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        remarks = Remarks()
        paths = list(images_below(source, remarks))
        if not paths:
            raise UsageError(f"{source} is no image, and holds none.", code="no-data")
        mean, scale = self._normalisation
        device = next(model.parameters()).device
        lines = []
        for path in paths:
            pixels = (self._reading.read(path, remarks).float() - mean) * scale
            confidence, label = model(pixels[None].to(device))[0].float().softmax(0).max(0)
            name = self.classes[int(label)] if self.classes else int(label)
            lines.append({"image": str(path), "class": name, "confidence": round(float(confidence), 4)})
        self._settle(remarks)
        yield write_json_lines(out / "classes.jsonl", lines)

    def synthetic_shape(self) -> SyntheticShape:
        return SyntheticShape(self._spec.shape, self._spec.classes)

    def for_new_run(self) -> Self:
        if self.dataset not in _USER_DATASETS:
            return self
        task = self.model_copy(update={"accept": self.accept or ()})
        remarks = Remarks()
        classes = self.classes
        if self._has_files():
            images = task._images(remarks)
            images.check()
            task = task._with_keys_of(images)
            classes = images.classes()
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
        if self.test_share is None and FolderImages(self, Remarks()).entries[0].split is None:
            task = self.model_copy(update={"test_share": _DEFAULT_TEST_SHARE})
        if task.test_share and not self.site_folds:
            FolderImages(task, remarks := Remarks()).check_drawn_split()
            task._settle(remarks, telling=False)
        return task

    def folded_test_share(self) -> float:
        return self.test_share or 0.0

    def layout_advice(self) -> str:
        return f"{EXPECTED} {contents(self.folder)}" if self.dataset == "folder" and self.path else ""

    def class_members(self, data: Data) -> Mapping[str, NDArray[np.bool_]]:
        return {name: as_array(data.labels) == number for number, name in enumerate(self.classes or ())}

    def positive_class_name(self) -> str:
        return self.classes[1] if self.classes and len(self.classes) == 2 else ""

    def example_thumbnail(self, example: Any) -> Image.Image | None:
        if self.dataset not in _USER_DATASETS:
            return None
        return Image.fromarray(example[0].expand(3, -1, -1).permute(1, 2, 0).to(torch.uint8).numpy())

    def _has_files(self) -> bool:
        """Return whether there is data to look at. A server that is given the classes and the shape needs none."""
        if self.classes and self.size and self.channels:
            return self.path is not None and self.path.is_dir() and any(self.path.iterdir())
        return self.path is not None or self.repository is not None

    def _images(self, remarks: Remarks) -> FolderImages | HubImages:
        return HubImages(self) if self.dataset == "huggingface" else FolderImages(self, remarks)

    def _with_keys_of(self, images: FolderImages | HubImages) -> Self:
        """Return a copy of the task with unset settings, such as `classes`, inferred from the training images."""
        found = {"classes": images.classes(), **images.found_keys()}
        return self.model_copy(update={key: value for key, value in found.items() if getattr(self, key) is None})

    def _settle(self, remarks: Remarks, *, telling: bool = True) -> None:
        """Raise for the findings that stop a checked run, and if `telling` log the others."""
        findings = list(remarks.findings(checks.STOPPING if self.is_checked else ()))
        is_stopped = any(each.stops and not each.is_accepted(self.accept or ()) for each in findings)
        if telling or is_stopped:
            settle(findings, self.accept or ())

    @property
    def _reading(self) -> Reading:
        return Reading(self._spec.shape, self.window, self.background)

    @cached_property
    def _spec(self) -> Spec:
        if self.dataset == "folder" or self.dataset == "huggingface":
            if not (self.classes and self.size and self.channels):
                raise UsageError(
                    "Your own images need task.classes, task.size and task.channels. Set them.", code="missing-key"
                )
            return Spec((self.channels, *self.size), len(self.classes), (0.5,), (0.25,))
        return benchmarks.spec(self.dataset, self.split)

    @cached_property
    def _normalisation(self) -> tuple[Tensor, Tensor]:
        mean, deviation = (255 * torch.tensor(values).view(-1, 1, 1) for values in (self._spec.mean, self._spec.std))
        return mean, 1 / deviation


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
