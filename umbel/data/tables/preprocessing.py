"""The preprocessing of tables that all sites share: numbers are standardised, and categories are one-hot encoded."""

import itertools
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
from umbel.common.findings import Unsettled, settle
from umbel.data.tables.checks.declared import Declared
from umbel.data.tables.checks.grid import numeric_columns
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, Series, as_categories, is_numeric, pandas
from umbel.data.tables.identifiers import identifier_error
from umbel.data.tables.summary import Column

logger = logging.getLogger(__name__)

_FAR = 20  # standard deviations from the mean. By Chebyshev's inequality, at most 1 training row in 400 is further.
_MOST_FAR_SHARE = 0.01  # a larger share of such rows suggests another unit
_MOST_WARNINGS = 10


class Encoding(Settings):
    """How one column becomes model inputs. A missing cell gives zeros, which stand for the mean or for no category."""

    name: str
    mean: float = 0.0
    scale: float = Field(1.0, gt=0)
    categories: tuple[str, ...] | None = None

    @classmethod
    def of(cls, column: Column, categories: Sequence[str] | None = None) -> Self:
        """Return the encoding for a column's statistics, or for the `categories` that the study has declared."""
        if column.kind == "identifier":
            raise identifier_error(column.name)
        if categories is not None:
            return cls(name=column.name, categories=tuple(categories))
        if column.kind in ("mixed", "text"):
            code = "numbers-and-text" if column.kind == "mixed" else "too-many-categories"
            raise Unsettled([finding(code, column.name)])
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
            return _standardised(numbers[:, None], [self])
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
        declared: The categories and limits that each table is held to, if there are any.
    """

    def __init__(self, encodings: Iterable[Encoding], declared: Declared | None = None) -> None:
        self._declared = declared or Declared()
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
        places = {column_key(str(name)): place for place, name in reversed(list(enumerate(frame.columns)))}
        sources = [places.get(column_key(each.name)) for each in self.encodings]
        settle(self._declared.violations(frame.iloc[:, [each for each in sources if each is not None]]), ())
        numeric = numeric_columns(frame)
        firsts = itertools.accumulate((each.width for each in self.encodings), initial=0)
        inputs = np.zeros((len(frame), self.width), dtype)
        numbers = []
        for encoding, source, first in zip(self.encodings, sources, firsts, strict=False):
            if source is not None and numeric[source] and encoding.categories is None:
                numbers.append((encoding, source, first))
                continue
            if source is None:
                logger.warning("The table has no column %r, so all its cells count as missing.", encoding.name)
            column = pandas().Series(np.nan, frame.index) if source is None else frame.iloc[:, source]
            inputs[:, first : first + encoding.width] = encoding.apply(column)
        if numbers:
            encodings, taken, given = map(list, zip(*numbers, strict=True))
            inputs[:, given] = _standardised(frame.iloc[:, taken].to_numpy(np.float64, na_value=np.nan), encodings)
        return inputs


def _standardised(numbers: NDArray[np.float64], encodings: Sequence[Encoding]) -> NDArray[np.float64]:
    """Return a matrix of numbers with each column standardised by its encoding."""
    inputs = numbers - [each.mean for each in encodings]
    inputs /= [each.scale for each in encodings]
    far = ((inputs > _FAR) | (inputs < -_FAR)).sum(0)
    # A skewed column has one or two such cells by chance, which suggest nothing unless they are most of its cells.
    allowed = max(_MOST_FAR_SHARE * len(inputs), min(2, len(inputs) / 2))
    for place in np.flatnonzero(far > allowed)[:_MOST_WARNINGS]:
        logger.warning(
            "%d cell(s) of %r are over %d deviations from the model's mean. Are they in another unit?",
            far[place],
            encodings[place].name,
            _FAR,
            extra={"code": "values-far-from-mean"},
        )
    return inputs
