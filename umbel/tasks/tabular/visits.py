"""Finding what a patient's several rows are, from columns that the study may leave unread: visits, or endpoints."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from umbel.common.findings import Finding
from umbel.data.folders import some
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.dialect import column_key
from umbel.data.tables.formats.files import read_raw
from umbel.data.tables.formats.raw import Request
from umbel.data.tables.frames import Frame, find_column
from umbel.data.tables.values.meaning import Meaning
from umbel.data.tables.values.typed import typed_table
from umbel.tasks.tabular.reader import TableReader

_PERSONS = ("patient", "pat", "pt", "subject", "subj", "participant", "person", "record", "patienten")
_NUMBERS = ("id", "no", "nr", "num", "number", "nummer", "mrn")
_PATIENT_IDS = (
    *("id", "pid", "mrn", "usubjid", "patient", "subject", "participant", "study_id", "pat_mrn_id"),
    *map("".join, itertools.product(_PERSONS, ("", "_", "."), _NUMBERS)),
)
# CDISC's tables have a row for each patient and parameter, such as overall and progression-free survival.
_ENDPOINTS = ("paramcd", "param", "endpoint", "lbtestcd", "vstestcd", "qstestcd")
_FEWEST_PATIENTS = 15  # with fewer values the column may be a group's number
_FEWEST_REPEATS = 5
_REPEATED_SHARE = 0.05  # fewer further visits than this barely change a standard error


def repeated_patients(files: Sequence[Path], reader: TableReader) -> Iterator[Finding]:
    """Yield a finding for each column that `reader` passes over, is named like a patient's id, and repeats."""
    skipped, wanted = set(map(column_key, reader.skipped)), set(map(column_key, reader.wanted))
    unread = [key for key in _PATIENT_IDS if key in skipped or not (reader.others or key in wanted)]
    if not unread:
        return
    for file in files:
        frame = _read_with(unread, file, reader)
        site = find_column(frame, reader.site_column) if reader.site_column else None
        for name in frame.columns:
            if column_key(name) not in unread or column_key(name) == column_key(reader.site_column or ""):
                continue
            visits = frame[[name]].assign(site=site).dropna(subset=name)  # two sites may both have a patient 1
            patients = len(visits.drop_duplicates())
            repeats = len(visits) - patients
            if patients >= _FEWEST_PATIENTS and repeats >= max(_FEWEST_REPEATS, _REPEATED_SHARE * len(visits)):
                detail = f"{len(visits)} rows have {patients} different values"
                yield finding("repeated-patients", name, detail, where=str(file))


def several_endpoints(files: Sequence[Path], reader: TableReader) -> Iterator[Finding]:
    """Yield a finding for each file in which most patients have rows for different endpoints."""
    outcomes = set(map(column_key, reader.outcomes))
    for file in files:
        frame = _read_with(_ENDPOINTS, file, reader)
        patients = [find_column(frame, name) for name in (reader.site_column, reader.provider_column) if name]
        for name in frame.columns:
            if column_key(name) not in _ENDPOINTS or column_key(name) in outcomes:
                continue
            endpoints = frame[name].groupby([each.array for each in patients if each is not None]).nunique()
            if (endpoints > 1).mean() > 0.5:
                detail = f"it has {some([repr(each[:40]) for each in frame[name].dropna().unique()])}"
                yield finding("several-endpoints", name, detail, where=str(file))
                break


def _read_with(others: Sequence[str], file: Path, reader: TableReader) -> Frame:
    """Read the columns that the study names as text, with those of the `others` that the file has."""
    wanted = reader.at(file).in_file(reader.wanted)
    request = Request(
        wanted=wanted,
        only=[*others, *wanted, *reader.identifier_columns],
        encoding=reader.encoding,
        sheet=reader.sheet,
        skips_twins=True,
    )
    table = read_raw(file, request)
    return typed_table(table, [Meaning(is_identifier=True)] * len(table.columns), ".")[0]
