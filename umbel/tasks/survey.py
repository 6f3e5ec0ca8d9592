"""The statistics of the rows that one process holds."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from umbel.common.config.schema import SharedConfig
from umbel.common.errors import UsageError
from umbel.tables.cells import Cells
from umbel.tables.frames import pandas
from umbel.tables.summary import Column, merged, summarise
from umbel.tasks.base import Data, Task
from umbel.tasks.labels import as_array
from umbel.tasks.partition import Indices, group, partition
from umbel.tasks.table_task import TableTask


@dataclass(frozen=True)
class Survey:
    """The columns' statistics over all sites, and each site's own unless they went into a secure sum."""

    overall: list[Column]
    sites: Mapping[str, list[Column]]


def surveyed_rows(task: Task, *, training: bool) -> Data:
    """Return the training rows, or all of them."""
    if not isinstance(task, TableTask):
        raise UsageError("Statistics are for tables. Take the tabular task, or a subclass of umbel.TableTask.")
    data = task.rows() if training else task._all_rows()
    if not (isinstance(data, Data) and isinstance(data.examples, pandas().DataFrame)):
        raise UsageError(f"{type(task).__name__}.rows must return umbel.Data(frame), with a pandas.DataFrame.")
    return data


def shares_of(data: Data, config: SharedConfig) -> Mapping[str, Indices]:
    """Return the rows of each site that the data names, or else deal them at random."""
    if data.sites is None:
        return partition(data, config.clients.model_copy(update={"partition": "iid"}), seed=config.seed).sites
    names, codes = np.unique(as_array(data.sites), return_inverse=True)
    return dict(zip(map(str, names), group(codes, len(names)), strict=True))


def simulated_survey(config: SharedConfig, task: Task, training: bool) -> Survey:
    """Return what the sites would tell with no least cell size. Training needs no exact quantiles."""
    data = surveyed_rows(task, training=training)
    if not len(data):
        raise UsageError(f"The task found no rows in {task.path}. Check task.path.")
    shares = shares_of(data, config) if data.sites is not None or not training else {"all": np.arange(len(data))}
    sites = {site: summarise(data.examples.iloc[rows], most=1 if training else None) for site, rows in shares.items()}
    overall = merged(sites.values())
    if config.secure_aggregation.enabled:
        return Survey([column.model_copy(update={"cells": Cells()}) for column in overall], {})
    return Survey(overall, sites)
