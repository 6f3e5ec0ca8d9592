"""The one preprocessing that all sites share: standardised numbers, and one input for each category."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from umbel.common.config.settings import Settings
from umbel.common.errors import UsageError
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, Series, as_categories, find_column, is_numeric, pandas
from umbel.data.tables.identifiers import identifier_error
from umbel.data.tables.summary import MAX_CATEGORIES, Column

logger = logging.getLogger(__name__)

_FAR = 20
_FEW = 0.01  # of the rows. Of the training rows, no more than one in 400 can be that far.


class Encoding(Settings):
    """How one column becomes inputs. A missing cell gives zeros: a number's mean, or none of the categories."""

    name: str
    mean: float = 0.0
    scale: float = Field(1.0, gt=0)
    categories: tuple[str, ...] | None = None

    @classmethod
    def of(cls, column: Column) -> Self:
        if column.kind == "mixed":
            raise UsageError(
                f"The column {column.name!r} holds numbers at some sites and text at others. `umbel stats` shows "
                "where. Mend it, or list it in task.categorical or task.ignore."
            )
        if column.kind == "identifier":
            raise identifier_error(column.name)
        if column.kind == "text":
            raise UsageError(
                f"The column {column.name!r} has over {MAX_CATEGORIES} different texts, so it is no category. If it "
                "names the patient, set task.provider_column. Otherwise list it in task.ignore."
            )
        if column.kind == "number":
            varies = (column.std or 0) > 1e-12 * abs(column.mean)
            # Twelve digits are the same in whatever order the sites' sums were added.
            return cls(
                name=column.name, mean=float(f"{column.mean:.12g}"), scale=float(f"{column.std:.12g}") if varies else 1
            )
        return cls(name=column.name, categories=tuple(column.categories))

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)

    def described(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"categories"} if self.categories is None else {"mean", "scale"})

    def codes(self, column: Series) -> NDArray[np.int64]:
        """Return the place of each cell among the categories, or -1."""
        return pandas().Categorical(as_categories(column), self.categories).codes.astype(np.int64)

    def apply(self, column: Series) -> NDArray[np.generic]:
        """Return a row of inputs for each cell."""
        if self.categories is None:
            if column.notna().any() and not is_numeric(column):
                raise UsageError(f"The column {self.name!r} holds text here, and numbers for the model.")
            numbers = column.to_numpy(np.float64, na_value=np.nan)
            inputs = np.nan_to_num((numbers - self.mean) / self.scale)
            if (far := int((np.abs(inputs) > _FAR).sum())) > _FEW * len(inputs):
                logger.warning(
                    "%d cell(s) of %r are over %d deviations from the model's mean. Are they in another unit?",
                    far,
                    self.name,
                    _FAR,
                )
            return inputs[:, None]
        codes = self.codes(column)
        if len(unknown := column[(codes < 0) & column.notna().to_numpy()]):
            logger.warning(
                "%d cell(s) of %r, such as %r, are none of the model's categories, and count as missing.",
                len(unknown),
                self.name,
                str(unknown.iloc[0])[:40],
            )
        return codes[:, None] == np.arange(self.width)


class Preprocessing:
    """Turns a data frame into the model's inputs. The order of the frame's columns doesn't matter."""

    def __init__(self, encodings: Iterable[Encoding]) -> None:
        self.encodings: Sequence[Encoding] = sorted(encodings, key=lambda each: column_key(each.name))
        self.width = sum(each.width for each in self.encodings)

    def apply(self, frame: Frame) -> Tensor:
        """Return a row of `width` inputs for each of the frame's. A column that it lacks counts as missing."""
        inputs = np.zeros((len(frame), self.width), np.float32)
        first = 0
        for encoding in self.encodings:
            if (column := find_column(frame, encoding.name)) is None:
                logger.warning("The table has no column %r, so all its cells count as missing.", encoding.name)
            else:
                inputs[:, first : first + encoding.width] = encoding.apply(column)
            first += encoding.width
        return torch.from_numpy(inputs)
