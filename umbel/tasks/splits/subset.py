"""Extracting one site's examples from pooled data, so that a task's own loader can't reach other sites' by mistake."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from umbel.tasks.base import Data
from umbel.tasks.splits.partition import Indices


class Rows(Dataset[Any]):
    """A view of some examples of a data set. Unlike torch's `Subset`, it has no public attribute for the whole."""

    def __init__(self, examples: Any, indices: Indices) -> None:
        self._examples = examples
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._examples[self._indices[index].tolist()]


def subset(data: Data, indices: Indices) -> Data:
    """Return the data at `indices`. Tensors, arrays, lists and dataframes keep their types."""
    if np.array_equal(indices, np.arange(len(data))):
        return data
    columns = {name: getattr(data, name) for name in ("examples", "labels", "sites", "providers", "ids", "weights")}
    return replace(data, **{name: _take(column, indices) for name, column in columns.items() if column is not None})


def _take(column: Any, indices: Indices) -> Any:
    if type(column) is TensorDataset:
        return TensorDataset(*(_take(tensor, indices) for tensor in column.tensors))
    if isinstance(column, Tensor):
        return column[torch.from_numpy(indices)]
    if isinstance(column, np.ndarray) and not isinstance(column, np.memmap):
        return column[indices]
    if isinstance(column, list | tuple | range):
        return [column[index] for index in indices]
    if hasattr(column, "iloc"):
        return column.iloc[indices].reset_index(drop=True)
    return Rows(column, indices)
