"""The `image` task: classification of benchmark images or of the user's own."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.utils.data import TensorDataset

from umbel.common.codecs import SyntheticShape
from umbel.common.errors import UsageError
from umbel.common.seeding import numpy_generator
from umbel.data.folders import Remarks, contents, files_below
from umbel.data.images import is_image
from umbel.data.tables.lines import write_json_lines
from umbel.metrics.scores import classification_metrics
from umbel.tasks.base import Data, Split, Task
from umbel.tasks.image import benchmarks, folder, models
from umbel.tasks.image.benchmarks import Spec
from umbel.tasks.image.hub import HubImages
from umbel.tasks.image.layout import EXPECTED, Entry, find_entries
from umbel.tasks.image.pixels import Reading, find_keys, find_shape
from umbel.tasks.labels import as_array

_FOLDER_KEYS = ("classes", "size", "channels", "window", "background", "test_share")
_USER_DATASETS = ("folder", "huggingface")
_DEFAULT_TEST_SHARE = 0.2


class ImageTask(Task):
    """Classify images, which are held as levels from 0 to 255 and normalised by public constants."""

    name: ClassVar[str] = "image"
    headline: ClassVar[str] = "accuracy"
    continuous_inputs: ClassVar[bool] = True
    fork_safe: ClassVar[bool] = True
    site_keys: ClassVar[frozenset[str]] = frozenset({"download", "providers", "repository"})
    machine_keys: ClassVar[frozenset[str]] = frozenset({"download"})
    values_needing_consent: ClassVar[Mapping[str, Any]] = {"subfolders": "plain", "other_classes": "skip"}
    split_keys: ClassVar[frozenset[str]] = frozenset({"test_share"})
    reading_keys: ClassVar[tuple[str, ...]] = ("window", "background", "test_share")

    dataset: Literal["digits", "mnist", "fashion-mnist", "emnist", "cifar10", "cifar100", "folder", "huggingface"] = (
        Field("digits", description="`folder` reads your own images, and `huggingface` a data set of that library.")
    )
    download: bool = Field(False, description="Fetch a missing benchmark into `path`.")
    split: benchmarks.EmnistSplit = Field("balanced", description="`emnist`: which of its label sets.")
    model: models.Name = Field("mlp", description="The architecture, sized to the data.")
    hidden: tuple[PositiveInt, ...] = Field((200, 200), description="`mlp`: the widths of its hidden layers.")
    augment: bool = Field(False, description="Train on random shifts and mirror images.")
    classes: tuple[str, ...] | None = Field(None, min_length=1, description="`folder`: class names. Unset: found.")
    size: tuple[PositiveInt, PositiveInt] | None = Field(
        None, description="`folder`: height and width. Unset: the commonest, scaled down to 224."
    )
    channels: Literal[1, 3] | None = Field(None, description="`folder`: grey or colour. Unset: found.")
    window: tuple[float, float] | None = Field(
        None, description="`folder`: the values that are black and white in images of over 8 bits. Unset: found."
    )
    background: int | None = Field(
        None, ge=0, le=255, description="`folder`: the grey behind what is transparent. Unset: white, if it is found."
    )
    test_share: float | None = Field(
        None, ge=0, lt=1, description="`folder`: chance that an image is for the test. Unset: 0.2 with no splits."
    )
    repository: str | None = Field(None, description="`huggingface`: a data set on the Hub. Unset: the one in `path`.")
    columns: dict[Literal["image", "label", "site", "provider"], str] = Field(
        {}, description="`huggingface`: the columns' names. The image and the label are found by their types."
    )
    cache_path: Path | None = Field(None, description="`folder`: where decoded images are kept. Unset: `TMPDIR`.")
    providers: Annotated[int, Field(ge=1)] | Literal["folders"] | None = Field(
        None,
        description="A number of random groups, for trials. `folders` demands a patient's folder for each image.",
    )
    subfolders: Literal["patients", "plain"] = Field(
        "patients", description="`folder`: what the folders within a class are. A patient's images stay together."
    )
    other_classes: Literal["refuse", "skip"] = Field(
        "refuse", description="`folder`: what becomes of training images whose class is not among `classes`."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("give task.window as [lowest, highest]")
        return self

    @classmethod
    def recognise(cls, path: Path) -> dict[str, Any]:
        return benchmarks.recognise(path) or {
            "dataset": "huggingface" if (path / "dataset_dict.json").exists() else "folder"
        }

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> tuple[str, ...]:
        if options.get("dataset") == "huggingface":
            return "classes", "size", "channels", "columns"
        shared = ["test_share"] if options.get("test_share") is not None else []
        return ("classes", "size", "channels", *shared) if options.get("dataset") == "folder" else ()

    def resolved(self) -> Self:
        if (self.repository or self.columns) and self.dataset != "huggingface":
            raise UsageError(
                "task.repository and task.columns need task.dataset=huggingface. Set it, or drop them.", code="idle-key"
            )
        if self.dataset == "huggingface":
            if given := [key for key in self.reading_keys if getattr(self, key) is not None]:
                raise UsageError(f"task.{given[0]} applies only to a folder of images. Drop it.", code="idle-key")
            found = {} if self.classes and self.size and self.channels else self._hub.found_keys()
            return self.model_copy(update={key: value for key, value in found.items() if getattr(self, key) is None})
        if self.dataset != "folder":
            if given := [key for key in _FOLDER_KEYS if getattr(self, key) is not None]:
                raise UsageError(
                    f"task.{given[0]} applies only to your own images. Set task.dataset=folder.", code="idle-key"
                )
            needs_path = self.path is None and self.dataset != "digits"
            return self.model_copy(update={"path": Path("data", self.dataset).resolve()}) if needs_path else self
        if self.classes and self.size and self.channels:
            return self
        if self.path is None:
            raise UsageError(
                "Set task.path, or at a server with no data task.classes, task.size and task.channels.",
                code="missing-key",
            )
        return self._with_keys_from_data()

    def build_model(self) -> nn.Module:
        return models.build(self.model, self._spec.shape, self._spec.classes, hidden=self.hidden)

    def load(self, split: Split) -> Data | None:
        if self.dataset == "folder":
            data = self._load_folder(split)
        elif self.dataset == "huggingface":
            data = self._hub.load(split, self.classes or (), self._reading, self.cache_path)
        elif self.dataset == "digits":
            data = benchmarks.digits(split)
        else:
            data = benchmarks.load(self.dataset, self.split, self._folder(), split, download=self.download)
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
        paths = []
        for path in files_below(source):
            if is_image(path):
                paths.append(path)
            else:
                remarks.add("file(s) are no images that Umbel reads, and are left out", path)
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
        remarks.warn()
        yield write_json_lines(out / "classes.jsonl", lines)

    def synthetic_shape(self) -> SyntheticShape:
        return SyntheticShape(self._spec.shape, self._spec.classes)

    def for_new_run(self) -> Self:
        if self.dataset == "folder" and self.path and self.classes and self.size and self.channels:
            with contextlib.suppress(UsageError):  # a server may have no data, and `load` reports bad data
                return self._with_keys_from_data()
        return self

    def for_simulation(self) -> Self:
        if self.dataset == "folder" and self.test_share is None and self._entries[0].split is None:
            return self.model_copy(update={"test_share": _DEFAULT_TEST_SHARE})
        return self

    def _load_folder(self, split: Split) -> Data | None:
        root = self._folder()
        by_patient = self.providers == "folders"
        if self.subfolders == "patients" and (by_patient or folder.has_patient_folders(self._entries)):
            folder.require_whole_patients(root, self._entries)
            by_patient = True
        return folder.load(
            root,
            folder.in_split(root, self._entries, split, self.test_share, self._folds, by_patient=by_patient),
            split,
            classes=self.classes or (),
            reading=self._reading,
            by_patient=by_patient,
            require_patients=self.providers == "folders",
            skip_other_classes=self.other_classes == "skip",
            cache=self.cache_path,
        )

    def folded_test_share(self) -> float:
        return self.test_share or 0.0

    def layout_advice(self) -> str:
        return f"{EXPECTED} {contents(self._folder())}" if self.dataset == "folder" else ""

    def class_members(self, data: Data) -> Mapping[str, NDArray[np.bool_]]:
        return {name: as_array(data.labels) == number for number, name in enumerate(self.classes or ())}

    def positive_class_name(self) -> str:
        return self.classes[1] if self.classes and len(self.classes) == 2 else ""

    def example_thumbnail(self, example: Any) -> Image.Image | None:
        if self.dataset not in _USER_DATASETS:
            return None
        return Image.fromarray(example[0].expand(3, -1, -1).permute(1, 2, 0).to(torch.uint8).numpy())

    def _with_keys_from_data(self) -> Self:
        """Return a copy of the task with unset settings, such as `classes`, inferred from the training images."""
        entries = [entry for entry in self._entries if entry.split != "test"] or self._entries
        paths = [entry.path for entry in entries]
        found = {"classes": folder.find_classes(entries), "size": self.size or find_shape(paths), **find_keys(paths)}
        return self.model_copy(update={key: value for key, value in found.items() if getattr(self, key) is None})

    @cached_property
    def _entries(self) -> list[Entry]:
        return find_entries(self._folder(), self.classes or ())

    @property
    def _hub(self) -> HubImages:
        return HubImages(self.path, self.repository, {str(kind): name for kind, name in self.columns.items()})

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

    def _folder(self) -> Path:
        if self.path is None:
            raise UsageError(
                f"task.dataset = {self.dataset!r} needs task.path. Set it to the folder with the data.",
                code="missing-key",
            )
        return self.path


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
