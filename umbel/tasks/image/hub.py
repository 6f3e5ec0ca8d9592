"""Reading images from a Hugging Face `datasets` data set, on the Hub or saved in a folder."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from umbel.common.config.extras import require_datasets
from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError
from umbel.data.tables.lines import identifier
from umbel.metrics.multi_label import UNKNOWN
from umbel.tasks.base import Data, Split
from umbel.tasks.image.folder import as_dataset
from umbel.tasks.image.keys import ImageKeys
from umbel.tasks.image.labels import Marks, matrix_of, names_in
from umbel.tasks.image.pixels import Reading, usual_size

_SPLITS = {"train": ("train",), "test": ("test", "validation")}
_MEASURED = 256  # the most images that are sampled to find the size and the number of channels
_GREY = ("1", "L", "LA")


class HubImages:
    """The training and test images of a Hugging Face data set, from `task.repository` or else from `task.path`."""

    def __init__(self, keys: ImageKeys) -> None:
        path, repository = keys.path, keys.repository
        self._keys = keys
        self._library = library = require_datasets()
        self._source = source = repository or path
        if source is None or not (repository or (path and path.is_dir())):
            raise UsageError(
                "task.dataset = 'huggingface' needs task.repository, or a folder in task.path. Set one.",
                code="missing-key",
            )
        try:
            was_saved = not repository and any(
                Path(source, name).exists() for name in ("dataset_dict.json", "state.json")
            )
            found = library.load_from_disk(str(source)) if was_saved else library.load_dataset(str(source))
        except (OSError, ValueError, library.exceptions.DatasetsError) as error:
            raise UsageError(f"The data set {source} can't be loaded: {error}", code="unreadable-file") from None
        self._splits = found if isinstance(found, Mapping) else {"train": found}
        self._columns: dict[str, str] = {str(kind): name for kind, name in keys.columns.items()}

    def check(self) -> None:
        """Do nothing, since the data set's own types say what its columns are."""

    def classes(self) -> tuple[str, ...]:
        rows = self._training_rows()
        label = self._column(rows, "label")
        if self._is_multi_label(rows):
            return tuple(_class_names(rows.features[label]) or names_in(self._marks(rows, label)))
        return tuple(getattr(rows.features[label], "names", None) or sorted(set(self._names(rows, label))))

    def found_keys(self) -> dict[str, Any]:
        """Return values for `task.size` and `task.channels`, inferred from the training split."""
        rows = self._training_rows()
        images = list(self._images(rows.select(range(0, len(rows), math.ceil(len(rows) / _MEASURED)))))
        size = usual_size(Counter((each.height, each.width) for each in images))
        grey = all(each.mode in _GREY for each in images)
        return {"size": size, "channels": 1 if grey else 3, "multi_label": self._is_multi_label(rows) or None}

    def load(self, split: Split, reading: Reading) -> Data | None:
        if (rows := self._split(split)) is None:
            return None
        labels = self._labels(rows, split)
        images = (_pixels(image, reading) for image in self._images(rows))
        owners = {
            kind: self._names(rows, self._column(rows, kind)) for kind in ("site", "provider") if kind in self._columns
        }
        examples = as_dataset(images, labels, reading, self._keys.cache_path)
        return Data(examples, labels, owners.get("site"), owners.get("provider"))

    def _labels(self, rows: Any, split: Split) -> torch.Tensor:
        classes, column = self._keys.classes or (), self._column(rows, "label")
        if self._keys.multi_label:
            return matrix_of(self._marks(rows, column), classes)
        names = self._names(rows, column)
        if unlisted := sorted(set(names) - set(classes)):
            raise UsageError(
                f"The {split} split has the class {unlisted[0]!r}, which task.classes doesn't list.",
                code="unlisted-class",
            )
        numbers = {name: number for number, name in enumerate(classes)}
        return torch.tensor([numbers[name] for name in names])

    def _is_multi_label(self, rows: Any) -> bool:
        return hasattr(rows.features[self._column(rows, "label")], "feature")  # which the types of lists have

    def _marks(self, rows: Any, column: str) -> list[Marks]:
        """Return the labels in a column of lists. A list names its labels, or has a 1 or a 0 for every label."""
        lists = rows.with_format(None)[column][:]
        if not all(isinstance(each, list) for each in lists):
            raise UsageError(f"A row of {self._source} has no list in {column}. Fill it in.", code="missing-cell")
        if names := _class_names(rows.features[column]):
            return [{names[number]: 1 for number in each} for each in lists]
        if len(set(map(len, lists))) == 1 and {value for each in lists for value in each} <= {0, 1, None}:
            digits = len(str(len(lists[0])))
            return [
                {f"{column} {at:0{digits}}": UNKNOWN if mark is None else int(mark) for at, mark in enumerate(each)}
                for each in lists
            ]
        return [dict.fromkeys(map(str, each), 1) for each in lists]

    def _training_rows(self) -> Any:
        if (rows := self._split("train")) is None:
            problem = f"The data set {self._source} has no train split, only {', '.join(self._splits)}."
            raise UsageError(problem, code="no-training-data")
        return rows

    def _split(self, split: Split) -> Any:
        return next((self._splits[name] for name in _SPLITS[split] if len(self._splits.get(name, ()))), None)

    def _column(self, rows: Any, kind: str) -> str:
        if (name := self._columns.get(kind)) is None:
            wanted = self._library.Image if kind == "image" else self._library.ClassLabel
            found = [name for name, feature in rows.features.items() if isinstance(feature, wanted)]
            if kind == "label" and not found:
                found = [name for name, feature in rows.features.items() if _class_names(feature)]
            if len(found) != 1:
                raise UsageError(
                    f"Set task.columns.{kind} to one of: {', '.join(found or rows.features)}.", code="missing-key"
                )
            return found[0]
        if name not in rows.features:
            raise UsageError(
                f"task.columns.{kind}: the data set has no column {name!r}. {suggest(name, rows.features)}",
                code="unknown-column",
            )
        return name

    def _names(self, rows: Any, column: str) -> list[str]:
        values = rows.with_format(None)[column][:]
        if classes := getattr(rows.features[column], "names", None):
            names = [None if value is None or value < 0 else str(classes[value]) for value in values]
        else:
            names = list(map(identifier, values))
        if None in names:
            raise UsageError(
                f"Row {names.index(None)} of {self._source} has no {column}. Fill it in, or drop the row.",
                code="missing-cell",
            )
        return [name for name in names if name is not None]

    def _images(self, rows: Any) -> Iterator[Image.Image]:
        column = self._column(rows, "image")
        for number, row in enumerate(rows.with_format(None).select_columns([column])):
            image = row[column]
            if not isinstance(image, Image.Image) or image.mode.startswith(("I", "F")):
                raise UsageError(
                    f"Row {number} of {self._source} has no 8-bit image in {column}. Deeper ones are read from "
                    "files, with task.dataset=folder.",
                    code="no-8-bit-image",
                )
            yield image


def _class_names(feature: Any) -> list[str] | None:
    """Return the classes of a column whose cells are lists of classes' numbers, or None for any other column."""
    return getattr(getattr(feature, "feature", None), "names", None)


def _pixels(image: Image.Image, reading: Reading) -> torch.Tensor:
    channels, height, width = reading.shape
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image).reshape(height, width, channels)).permute(2, 0, 1)
