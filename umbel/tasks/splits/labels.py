"""Turning labels, in whatever form a user has them, into the numbered classes that partitions work with."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from umbel.common.errors import UsageError

DEFAULT_BINS = 10


def as_array(column: Any) -> NDArray[Any]:
    """Return a list, an array, a series or a tensor of any dtype as an array. A single column is made flat."""
    if isinstance(column, Tensor):
        column = (column.double() if column.is_floating_point() and column.itemsize < 4 else column).numpy(force=True)
    try:
        array = np.asarray(column)
    except ValueError:  # each example has a list of its own length
        array = np.array([str(sorted(np.ravel(each).tolist())) for each in column])
    return array.reshape(len(array)) if array.ndim > 1 and array.size == len(array) else array


def classes_of(labels: Any, bins: int | None = None) -> NDArray[np.int64]:
    """Return each example's class, numbered from 0. With `bins`, numbers fall into that many classes of equal size.

    Each distinct row of a table is a class, which suits both one-hot labels and several labels for an example.
    """
    array = as_array(labels)
    if bins:
        if array.ndim > 1 or array.dtype.kind not in "iuf":
            raise UsageError(
                "clients.bins needs one number for each example in the data's labels. Drop it.", code="no-labels"
            )
        edges = np.nanquantile(array, np.linspace(0, 1, bins + 1)[1:-1])
        array = np.where(np.isnan(array), bins, np.searchsorted(edges, array))
    if array.dtype == object and len({isinstance(each, int | float) or type(each) for each in array.flat}) > 1:
        array = array.astype(str)  # such as names with None among them
    if array.ndim == 1:
        return np.unique(array, return_inverse=True)[1]
    rows, classes = np.unique(array.reshape(len(array), -1), axis=0, return_inverse=True)
    if _nearly_all_differ(len(rows), len(array)):
        raise UsageError(
            f"The data's labels have the shape {list(array.shape)}, and nearly all differ, so they make no classes. "
            "Give one class or one number for each example, or set clients.partition=iid.",
            code="labels-make-no-classes",
        )
    return classes.reshape(-1)


def label_classes(labels: Any, bins: int | None) -> NDArray[np.int64] | None:
    """Return each example's class number, or None if the labels are missing or make no classes.

    Continuous labels are put into quantile bins even if `bins` is not given.
    """
    if labels is not None:
        with contextlib.suppress(UsageError):
            return classes_of(labels, bins or (DEFAULT_BINS if look_continuous(labels) else None))
    return None


def class_names(labels: Any, classes: NDArray[np.int64]) -> list[str]:
    """Return a name for each of the classes that the labels fall into: its label, or for a bin its range."""
    array = as_array(labels)
    names = []
    for number in range(classes.max(initial=-1) + 1):
        own = array[classes == number]
        ranged = array.ndim == 1 and array.dtype.kind in "iuf" and len(own) and own.min() < own.max()
        names.append(f"{own.min():.4g} to {own.max():.4g}" if ranged else str(own[0]) if len(own) else "")
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def look_continuous(labels: Any) -> bool:
    """Return whether the labels look like continuous measurements, with too many values to be classes."""
    array = as_array(labels)
    if array.ndim > 1 or array.dtype.kind not in "iuf":
        return False
    values = np.unique(array[np.isfinite(array)])
    fractional = len(values) > DEFAULT_BINS and bool((values % 1).any())
    return fractional or _nearly_all_differ(len(values), len(array))


def _nearly_all_differ(distinct: int, count: int) -> bool:
    return distinct > max(DEFAULT_BINS, count / 2)
