"""Computing the column statistics of a table in a simulation, where one process holds every site's rows."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from umbel.common.config.schema import SharedConfig
from umbel.common.errors import UsageError
from umbel.data.tables.cells import Cells
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, pandas
from umbel.data.tables.summary import Column, merged, summarise
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.tasks.base import Data, Task
from umbel.tasks.labels import as_array
from umbel.tasks.partition import Indices, group, partition, require_named_sites
from umbel.tasks.table_task import TableTask


@dataclass(frozen=True)
class Survey:
    """A table's column statistics over all sites, and each site's own unless secure aggregation hides those."""

    overall: list[Column]
    sites: Mapping[str, list[Column]]


def table_task(task: Task) -> TableTask:
    if not isinstance(task, TableTask):
        raise UsageError(
            "Statistics are for tables. Take the tabular task, or a subclass of umbel.TableTask.", code="not-a-table"
        )
    return task


def checked_rows(task: TableTask, data: Data) -> Data:
    """Return `data`, the rows from a table task, or raise `UsageError` if it isn't a `Data` that holds a data frame."""
    if not (isinstance(data, Data) and isinstance(data.examples, pandas().DataFrame)):
        raise UsageError(
            f"{type(task).__name__}.rows must return umbel.Data(frame), with a pandas.DataFrame.",
            code="wrong-return-type",
        )
    return data


def shares_of(data: Data, config: SharedConfig) -> Mapping[str, Indices]:
    """Return each site's row indices: by the data's own site names, or else by a random even partition."""
    if data.sites is None:
        return partition(data, config.clients.model_copy(update={"partition": "iid"}), seed=config.seed).sites
    names, codes = np.unique(as_array(data.sites), return_inverse=True)
    return dict(zip(map(str, names), group(codes, len(names)), strict=True))


def simulated_survey(config: SharedConfig, task: Task, training: bool) -> Survey:
    """Compute the column statistics that a simulation's sites would report, with no small counts suppressed.

    With `training`, they are for preprocessing: they cover only the training rows, and have no exact quantiles.
    """
    table = table_task(task)
    data = checked_rows(table, table.all_rows())
    identifiers = table.identifier_columns(data)
    if training:
        data = checked_rows(table, table.rows())
    else:
        data = replace(data, examples=_with_numeric_outcomes(data.examples, table.outcome_columns()))
    if not len(data):
        raise UsageError(f"The task found no rows in {task.path}. Check task.path.", code="no-data")
    shares = shares_of(data, config) if data.sites is not None or not training else {"all": np.arange(len(data))}
    if config.clients.sites and data.sites is not None and (config.clients.partition == "natural" or not training):
        require_named_sites(config.clients, shares)
        shares = {site: rows for site, rows in shares.items() if site in config.clients.sites}
    sites = {
        site: summarise(data.examples.iloc[rows], identifiers, most=1 if training else None)
        for site, rows in shares.items()
    }
    overall = merged(sites.values())
    if shown := sum_mode(config).seen_by_server(sites):
        return Survey(overall, shown)
    return Survey([column.model_copy(update={"cells": Cells()}) for column in overall], {})  # no histogram adds up


def _with_numeric_outcomes(frame: Frame, outcomes: Collection[str]) -> Frame:
    """Return a copy of the table with outcome columns such as "0"/"1" as floats, so that their means are reported."""
    frame = frame.copy()
    for name in frame.columns:
        if column_key(str(name)) in map(column_key, outcomes):
            with contextlib.suppress(ValueError):
                frame[name] = frame[name].astype(float)
    return frame
