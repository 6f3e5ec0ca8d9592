"""Ids for the rows of a table that has none. A row's id depends on its content, not on its position in the table."""

import hashlib
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, Series, is_numeric, pandas

Hashes = NDArray[np.uint64]


def row_hashes(frame: Frame, skipped: Collection[str] = ()) -> Hashes:
    """Return a hash of each row's cells, which ignores missing cells and the order of the columns.

    It also ignores the `skipped` texts, given in lower case, so that it doesn't matter whether they count as missing.
    """
    total = np.zeros(len(frame), np.uint64)
    for name, column in frame.items():
        salt = _text_hashes([column_key(str(name))])
        if is_numeric(column):
            numbers = column.to_numpy(np.float64, na_value=np.nan)
            total += np.where(np.isnan(numbers), np.uint64(0), _mixed(_number_hashes(numbers) ^ salt))
        else:
            codes, distinct = pandas().factorize(column.array)
            cells = list(map(str, distinct.tolist()))
            hashes = _mixed(_cell_hashes(cells) ^ salt)
            hashes[[cell.lower() in skipped for cell in cells]] = 0
            total += np.append(hashes, np.uint64(0))[codes]
    return total


def row_ids(hashes: Hashes, sites: NDArray[Any] | None) -> Hashes:
    """Return an id for each row, made from the row's hash, its site and the number of identical rows before it.

    Identical rows are interchangeable, so an added duplicate gets a new id and the existing rows keep theirs.
    """
    if sites is not None:
        codes, names = pandas().factorize(sites)
        hashes = hashes + _text_hashes(map(str, names))[codes]
    counts = pandas().Series(hashes).groupby(hashes).cumcount().to_numpy(np.uint64)
    return _mixed(hashes) + counts


def patient_hashes(column: Series, patients: NDArray[Any] | None) -> Hashes:
    """Return one hash per patient of that patient's cells in `column`. Without `patients`, each row is a patient."""
    hashes = row_ids(row_hashes(column.to_frame("cell")), patients)
    if patients is None:
        return hashes
    codes, names = pandas().factorize(patients)
    totals = np.zeros(len(names), np.uint64)
    np.add.at(totals, codes, _mixed(hashes))
    return totals


def _number_hashes(numbers: NDArray[np.float64]) -> Hashes:
    return (numbers + 0.0).view(np.uint64)  # adding 0.0 turns -0.0 into 0.0


def _cell_hashes(cells: list[str]) -> Hashes:
    """Return a hash of each cell. Numbers are hashed by value, so "1", "1.0" and "1,0" agree in every file format."""
    with_points = np.array([cell.replace(",", ".") for cell in cells], object)
    numbers = pandas().to_numeric(with_points, errors="coerce").astype(np.float64)
    hashes = _number_hashes(numbers)
    hashes[np.isnan(numbers)] = _text_hashes(cells[place] for place in np.flatnonzero(np.isnan(numbers)))
    return hashes


def _text_hashes(texts: Iterable[str]) -> Hashes:
    digests = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def _mixed(hashes: Hashes) -> Hashes:
    """Scramble hashes with SplitMix64's finaliser, written out so that no library upgrade can change data splits."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return hashes
