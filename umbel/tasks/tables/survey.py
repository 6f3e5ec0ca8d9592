"""The column statistics and findings of a table in a simulation, where one process holds every site's rows."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from umbel.common.config.schema import SharedConfig
from umbel.common.errors import UsageError
from umbel.common.findings import Finding
from umbel.data.tables.cells import Cells
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import Frame, pandas
from umbel.data.tables.summary import Column, merged, require_few_columns, summarise, summarise_briefly
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.tasks.base import Data, Task
from umbel.tasks.splits.labels import as_array
from umbel.tasks.splits.partition import Indices, group, partition, require_named_sites
from umbel.tasks.splits.roles import held_out_names
from umbel.tasks.tables.checks import comparison_findings, distinct, own_findings
from umbel.tasks.tables.task import TableTask


@dataclass(frozen=True)
class Survey:
    """A table's column statistics over all sites, each site's own unless masks hide those, and the findings."""

    overall: list[Column]
    sites: Mapping[str, list[Column]]
    findings: Sequence[Finding] = ()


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
    require_few_columns(data.examples.shape[1])
    return data


def shares_of(data: Data, config: SharedConfig) -> Mapping[str, Indices]:
    """Return each site's row indices: by the data's own site names, or else by a random even partition."""
    if data.sites is None:
        return partition(data, config.clients.model_copy(update={"partition": "iid"}), seed=config.seed).sites
    names, codes = np.unique(as_array(data.sites), return_inverse=True)
    return dict(zip(map(str, names), group(codes, len(names)), strict=True))


def simulated_survey(config: SharedConfig, task: Task, training: bool) -> Survey:
    """Compute the column statistics and the findings that a simulation's sites would report, with nothing withheld.

    With `training`, the statistics are for preprocessing: they cover only the training rows, and have no quantiles. A
    task that needs no statistics then gets none. The findings always cover all the rows.
    """
    table = table_task(task)
    if training and not (table.needs_statistics or table.has_table()):
        return Survey([], {})
    data = _filled(table, table.all_rows())
    identifiers = table.identifier_columns(data)
    shares = _sites_taking_part(config, data, training)
    own = {site: summarise_briefly(data.examples.iloc[rows], identifiers) for site, rows in shares.items()}
    findings = distinct([*own_findings(table, data, shares), *comparison_findings(table, own)], table.accept or ())
    findings = table.with_remedies(findings, own)
    if training and not table.needs_statistics:
        return Survey([], {}, findings)
    if training:
        data = _filled(table, table.rows())
        shares = _sites_taking_part(config, data, training)
        if config.clients.partition == "natural":  # held-out users must not shape the preprocessing
            held_out = held_out_names(list(shares), config.clients, config.seed)
            shares = {site: rows for site, rows in shares.items() if site not in held_out}
        rows = np.concatenate([np.arange(0), *shares.values()])
        return Survey(summarise_briefly(data.examples.iloc[rows], identifiers), {}, findings)
    frame = _with_numeric_outcomes(data.examples, table.outcome_columns())
    shares = shares if data.sites is not None else shares_of(data, config)
    sites = {site: summarise(frame.iloc[rows], identifiers) for site, rows in shares.items()}
    overall = merged(sites.values())
    if shown := sum_mode(config).seen_by_server(sites):
        return Survey(overall, shown, findings)
    return Survey([column.model_copy(update={"cells": Cells()}) for column in overall], {}, findings)


def _filled(task: TableTask, data: Data) -> Data:
    if not len(checked_rows(task, data)):
        raise UsageError(f"The task found no rows in {task.path}. Check task.path.", code="no-data")
    return data


def _sites_taking_part(config: SharedConfig, data: Data, training: bool) -> Mapping[str, Indices]:
    """Return the rows of each site that the data names and the experiment includes. Unnamed rows are one site's."""
    if data.sites is None:
        return {"all": np.arange(len(data))}
    shares = shares_of(data, config)
    if config.clients.sites and (config.clients.partition == "natural" or not training):
        require_named_sites(config.clients, shares)
        return {site: rows for site, rows in shares.items() if site in config.clients.sites}
    return shares


def _with_numeric_outcomes(frame: Frame, outcomes: Collection[str]) -> Frame:
    """Return a copy of the table with outcome columns such as "0"/"1" as floats, so that their means are reported."""
    frame = frame.copy()
    for name in frame.columns:
        if column_key(str(name)) in map(column_key, outcomes):
            with contextlib.suppress(ValueError):
                frame[name] = frame[name].astype(float)
    return frame
