"""Turning cells into the labels of an image that can have several."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from umbel.common.failures import DataError, Failure
from umbel.data.folders import some
from umbel.data.tables.values.words import BOOLEANS, MISSING, TRUE, values_by_company
from umbel.metrics.multi_label import UNKNOWN

Marks = Mapping[str, int]  # 1, 0 or `UNKNOWN` by the label's name. A label that isn't there is 0.

_MARKS = {word: int(truth == TRUE) for word, truth in BOOLEANS.items()}
_MARKS |= dict.fromkeys(("1", "yes", "y", "positive", "pos", "present", "+"), 1)
_MARKS |= dict.fromkeys(("0", "no", "n", "negative", "neg", "absent", "-"), 0)


def known(cells: Sequence[str], missing: Collection[str]) -> list[str | None]:
    """Return the cells, with None for those that say that the label is unknown."""
    kept = values_by_company(set(cells))
    return [None if cell in missing or (cell.lower() in MISSING and cell not in kept) else cell for cell in cells]


def marks_of(column: str, cells: Sequence[str | None]) -> list[int]:
    """Return the cells of one label's column as 1, 0 or `UNKNOWN`."""
    if strange := sorted({cell for cell in cells if cell is not None and cell.lower() not in _MARKS}):
        raise DataError(
            f"The label column {column!r} has {some(strange)}, and each of several labels is 1 or 0, or yes or no. "
            "Recode those values, or list them in task.missing_labels to leave them out of the loss.",
            code="label-not-binary",
        )
    return [UNKNOWN if cell is None else _MARKS[cell.lower()] for cell in cells]


def listed(cell: str, separator: str) -> Marks:
    """Return the labels of a cell such as "Effusion|Mass", or "['Effusion', 'Mass']" as Python writes a list."""
    return dict.fromkeys(filter(None, (part.strip(" []'\"") for part in cell.split(separator))), 1)


def names_in(marks: Iterable[Marks]) -> tuple[str, ...]:
    return tuple(sorted({name for each in marks for name in each}))


def matrix_of(marks: Sequence[Marks], classes: Sequence[str]) -> Tensor:
    """Return a row for each image, with a column for each of `classes`."""
    if unlisted := sorted(set(names_in(marks)) - set(classes)):
        problem = f"The images have the label(s) {some(unlisted)}, which task.classes doesn't list. Add them."
        raise DataError(problem, Failure.UNKNOWN_CLASS)
    return torch.tensor([[each.get(name, 0) for name in classes] for each in marks])
