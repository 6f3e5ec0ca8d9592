"""The preprocessing of tables that all sites share: numbers are standardised, and categories are one-hot encoded."""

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

_FAR = 20  # standard deviations from the mean. By Chebyshev's inequality, at most 1 training row in 400 is further.
_MOST_FAR_SHARE = 0.01  # a larger share of such rows suggests another unit


class Encoding(Settings):
    """How one column becomes model inputs. A missing cell gives zeros, which stand for the mean or for no category."""

    name: str
    mean: float = 0.0
    scale: float = Field(1.0, gt=0)
    categories: tuple[str, ...] | None = None

    @classmethod
    def of(cls, column: Column) -> Self:
        if column.kind == "mixed":
            raise UsageError(
                f"The column {column.name!r} holds numbers at some sites and text at others. `umbel stats` shows "
                "where. Mend it, or list it in task.categorical or task.ignore.",
                code="numbers-and-text",
            )
        if column.kind == "identifier":
            raise identifier_error(column.name)
        if column.kind == "text":
            raise UsageError(
                f"The column {column.name!r} has over {MAX_CATEGORIES} different texts, so it is no category. If it "
                "names the patient, set task.provider_column. Otherwise list it in task.ignore.",
                code="too-many-categories",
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
        """Return each cell's index in `categories`, or -1 for a cell that is missing or has an unknown label."""
        return pandas().Categorical(as_categories(column), self.categories).codes.astype(np.int64)

    def apply(self, column: Series) -> NDArray[np.generic]:
        """Encode a column as an array with one row per cell and `width` columns. A missing number stays NaN."""
        if self.categories is None:
            if column.notna().any() and not is_numeric(column):
                raise UsageError(
                    f"The column {self.name!r} holds text here, and numbers for the model.", code="numbers-and-text"
                )
            numbers = column.to_numpy(np.float64, na_value=np.nan)
            inputs = (numbers - self.mean) / self.scale
            if (far := int((np.abs(inputs) > _FAR).sum())) > _MOST_FAR_SHARE * len(inputs):
                logger.warning(
                    "%d cell(s) of %r are over %d deviations from the model's mean. Are they in another unit?",
                    far,
                    self.name,
                    _FAR,
                    extra={"code": "values-far-from-mean"},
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
    """Turns a data frame into the model's inputs, in the same way at every site. A `TableTask` has one.

    Args:
        encodings: How each column is encoded. The inputs are ordered by column name, whatever the frame's own order.
    """

    def __init__(self, encodings: Iterable[Encoding]) -> None:
        self.encodings: Sequence[Encoding] = sorted(encodings, key=lambda each: column_key(each.name))
        self.width = sum(each.width for each in self.encodings)

    def apply(self, frame: Frame) -> Tensor:
        """Return the model's inputs for a table, as a float32 tensor with `width` values for each row.

        Args:
            frame: A pandas data frame. A column that it lacks counts as missing, and extra columns are ignored.
        """
        return torch.from_numpy(np.nan_to_num(self.with_gaps(frame, np.float32), copy=False))

    def with_gaps(self, frame: Frame, dtype: type[np.floating[Any]] = np.float64) -> NDArray[np.floating[Any]]:
        """Return the same inputs as `apply`, but in full precision and with NaN for each missing number.

        Args:
            frame: A pandas data frame.
            dtype: The type of the result.
        """
        inputs = np.zeros((len(frame), self.width), dtype)
        first = 0
        for encoding in self.encodings:
            if (column := find_column(frame, encoding.name)) is None:
                logger.warning("The table has no column %r, so all its cells count as missing.", encoding.name)
                column = pandas().Series(np.nan, frame.index)
            inputs[:, first : first + encoding.width] = encoding.apply(column)
            first += encoding.width
        return inputs
