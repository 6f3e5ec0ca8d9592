"""Partitions that the user gives: a saved file, a function, or a partitioner of Flower Datasets."""

import inspect
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.common.config.extras import require, require_datasets
from umbel.common.config.given import unlisted
from umbel.common.config.schema import ClientsConfig
from umbel.common.errors import UsageError
from umbel.common.storage.files import csv_text, undefused, write_atomic
from umbel.data.tables.lines import read_csv
from umbel.tasks.base import Data
from umbel.tasks.splits.labels import as_array, classes_of

Indices = NDArray[np.int64]

SERVER = "server"  # in a saved partition, the owner of the validation set
_COLUMNS = ("example", "site")


def given_partition(
    data: Data, clients: ClientsConfig, names: list[str], generator: np.random.Generator, *, validates: bool
) -> tuple[list[str], Indices]:
    """Apply the user's partition, and return the sites' names and each example's site number.

    The number `clients.count` stands for the server's validation set, and `clients.count + 1` for an unused example.
    """
    if clients.has_own_partition:
        sites = _from_code(data, clients, generator)
        return names, np.where(sites < 0, clients.count + 1, sites)
    if clients.path is None:
        raise UsageError(
            "clients.partition = 'file' needs clients.path. `umbel partition --out FILE` writes one.",
            code="missing-key",
        )
    owners = _read(clients.path, len(data))
    found = set(owners) - {SERVER, ""}
    if not found <= set(names):
        names = sorted(found)
    if len(names) != clients.count:
        raise UsageError(
            f"{clients.path} names {len(names)} sites. Set clients.count={len(names)}.", code="wrong-site-count"
        )
    if SERVER in owners and not validates:
        raise UsageError(
            f"{clients.path} gives the server a validation set. Set evaluate.validation to any share.",
            code="missing-key",
        )
    numbers = {name: number for number, name in enumerate([*names, SERVER, ""])}
    return names, np.array([numbers[owner] for owner in owners])


def write_partition(path: Path, shares: Mapping[str, Indices], examples: int) -> None:
    """Save a partition as a CSV file of example numbers and site names, which `clients.partition = "file"` reads."""
    owners = np.full(examples, "", dtype=object)
    for name, indices in shares.items():
        owners[indices] = name
    write_atomic(path, csv_text([_COLUMNS, *enumerate(owners)]).encode())


def _read(path: Path, examples: int) -> list[str]:
    owners: dict[int, str] = {}
    for where, (example, site) in read_csv(path, _COLUMNS):
        digits = example.removesuffix(".0")  # as a dataframe writes a column that has held a missing value
        number = int(digits) if digits.isdecimal() and len(digits) < 20 else examples
        if number >= examples or number in owners:
            raise UsageError(
                f"{where}: {example!r:.40} is no number from 0 to {examples - 1}, or it comes twice.",
                code="bad-partition",
            )
        if not site.isprintable():
            raise UsageError(f"{where}: the site's name is unprintable.", code="bad-site-name")
        owners[number] = undefused(site)
    if len(owners) < examples:
        raise UsageError(
            f"{path} has {len(owners)} examples, and the data has {examples}. Was it saved for other data?",
            code="partition-of-other-data",
        )
    return [owners[number] for number in range(examples)]


def _from_code(data: Data, clients: ClientsConfig, generator: np.random.Generator) -> Indices:
    """Return each example's site number, or -1 for none, from the function or class that the config names."""
    where = f"clients.partition = {clients.partition!r}"
    if clients.partition.startswith("flwr_datasets"):
        require("flwr_datasets", extra="datasets")
    try:
        code: Any = unlisted(clients.partition) or pkgutil.resolve_name(clients.partition)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"{where} can't be imported: {error}. Install it, or set import_path.", code="not-importable"
        ) from None
    if hasattr(code, "load_partition"):
        try:
            return _from_partitioner(code, data, clients, generator)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{where} refuses this data or clients.options: {error}", code="partitioner-refuses"
            ) from None
    sites = as_array(code(data, clients.count, generator, **clients.options))
    if (
        sites.shape != (len(data),)
        or sites.dtype.kind not in "iu"
        or not ((sites >= -1) & (sites < clients.count)).all()
    ):
        raise UsageError(
            f"{where} must return a whole number for each of the {len(data)} examples: its site, from 0 to "
            f"{clients.count - 1}, or -1 to leave it out.",
            code="bad-partition-function",
        )
    return sites.astype(np.int64)


def _from_partitioner(kind: Any, data: Data, clients: ClientsConfig, generator: np.random.Generator) -> Indices:
    """Return each example's site number, or -1 for none, from a partitioner class of Flower Datasets.

    The partitioner is given a shuffled table of the examples' labels, sites and providers.
    """
    order = generator.permutation(len(data))  # its IID partitioner cuts the rows as they lie
    columns = {"example": order}
    if data.labels is not None:
        columns["label"] = classes_of(data.labels, clients.bins)[order]
    for name, column in (("site", data.sites), ("provider", data.providers)):
        if column is not None:
            columns[name] = as_array(column).astype(str)[order]
    usual = {"num_partitions": clients.count, "partition_by": "label", "seed": int(generator.integers(2**31))}
    takes = inspect.signature(kind).parameters
    partitioner = kind(**{key: value for key, value in usual.items() if key in takes} | clients.options)
    partitioner.dataset = require_datasets().Dataset.from_dict(columns)
    if (count := partitioner.num_partitions) != clients.count:
        raise UsageError(f"{kind.__name__} makes {count} sites. Set clients.count={count}.", code="wrong-site-count")
    sites = np.full(len(data), -1)
    for site in range(count):
        members = np.array(partitioner.load_partition(site)["example"][:], dtype=np.int64)
        if (sites[members] >= 0).any():
            raise UsageError(
                f"{kind.__name__} gives an example to two sites. Choose a partitioner that deals rows.",
                code="bad-partition",
            )
        sites[members] = site
    return sites
