"""Pictures from a data set of Hugging Face's `datasets` library."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from umbel.common.config.extras import require
from umbel.common.config.settings import suggest
from umbel.common.errors import UsageError
from umbel.data.tables.lines import identifier
from umbel.tasks.base import Data, Split
from umbel.tasks.image.folder import held
from umbel.tasks.image.pixels import Reading, usual_size

_SPLITS = {"train": ("train",), "test": ("test", "validation")}
_MEASURED = 256  # pictures, for their size and colour
_GREY = ("1", "L", "LA")


class HubPictures:
    """The splits of one data set. A column that `columns` doesn't name is found by its type."""

    def __init__(self, path: Path | None, repository: str | None, columns: Mapping[str, str]) -> None:
        self._library = library = require("datasets", extra="datasets")
        self._source = source = repository or path
        if source is None or not (repository or (path and path.is_dir())):
            raise UsageError("task.dataset = 'huggingface' needs task.repository, or a folder in task.path. Set one.")
        try:
            was_saved = not repository and any(
                Path(source, name).exists() for name in ("dataset_dict.json", "state.json")
            )
            found = library.load_from_disk(str(source)) if was_saved else library.load_dataset(str(source))
        except (OSError, ValueError, library.exceptions.DatasetsError) as error:
            raise UsageError(f"The data set {source} can't be loaded: {error}") from None
        self._splits = found if isinstance(found, Mapping) else {"train": found}
        self._columns = columns

    def found_keys(self) -> dict[str, Any]:
        """Return the `classes`, `size` and `channels` that suit the training split."""
        rows = self._split("train")
        if rows is None:
            raise UsageError(f"The data set {self._source} has no train split, only {', '.join(self._splits)}.")
        label = self._column(rows, "label")
        names = getattr(rows.features[label], "names", None) or sorted(set(self._names(rows, label)))
        pictures = list(self._pictures(rows.select(range(0, len(rows), math.ceil(len(rows) / _MEASURED)))))
        size = usual_size(Counter((each.height, each.width) for each in pictures))
        grey = all(each.mode in _GREY for each in pictures)
        return {"classes": tuple(names), "size": size, "channels": 1 if grey else 3}

    def load(self, split: Split, classes: Sequence[str], reading: Reading, cache: Path | None) -> Data | None:
        if (rows := self._split(split)) is None:
            return None
        numbers = {name: number for number, name in enumerate(classes)}
        names = self._names(rows, self._column(rows, "label"))
        if strangers := sorted(set(names) - numbers.keys()):
            raise UsageError(f"The {split} split has the class {strangers[0]!r}, which task.classes doesn't list.")
        labels = torch.tensor([numbers[name] for name in names])
        images = (_levels(picture, reading) for picture in self._pictures(rows))
        owners = {
            kind: self._names(rows, self._column(rows, kind)) for kind in ("site", "provider") if kind in self._columns
        }
        return Data(held(images, labels, reading, cache), labels, owners.get("site"), owners.get("provider"))

    def _split(self, split: Split) -> Any:
        return next((self._splits[name] for name in _SPLITS[split] if len(self._splits.get(name, ()))), None)

    def _column(self, rows: Any, kind: str) -> str:
        if (name := self._columns.get(kind)) is None:
            wanted = self._library.Image if kind == "image" else self._library.ClassLabel
            found = [name for name, feature in rows.features.items() if isinstance(feature, wanted)]
            if len(found) != 1:
                raise UsageError(f"Set task.columns.{kind} to one of: {', '.join(found or rows.features)}.")
            return found[0]
        if name not in rows.features:
            raise UsageError(
                f"task.columns.{kind}: the data set has no column {name!r}. {suggest(name, rows.features)}"
            )
        return name

    def _names(self, rows: Any, column: str) -> list[str]:
        values = rows.with_format(None)[column][:]
        if classes := getattr(rows.features[column], "names", None):
            values = [None if value is None or value < 0 else classes[value] for value in values]
            names = [None if value is None else str(value) for value in values]
        else:
            names = list(map(identifier, values))
        if None in names:
            raise UsageError(f"Row {names.index(None)} of {self._source} has no {column}. Fill it in, or drop the row.")
        return [name for name in names if name is not None]

    def _pictures(self, rows: Any) -> Iterator[Image.Image]:
        column = self._column(rows, "image")
        for number, row in enumerate(rows.with_format(None).select_columns([column])):
            picture = row[column]
            if not isinstance(picture, Image.Image) or picture.mode.startswith(("I", "F")):
                raise UsageError(
                    f"Row {number} of {self._source} has no 8-bit picture in {column}. Deeper ones are read from "
                    "files, with task.dataset=folder."
                )
            yield picture


def _levels(picture: Image.Image, reading: Reading) -> torch.Tensor:
    channels, height, width = reading.shape
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(picture).reshape(height, width, channels)).permute(2, 0, 1)
