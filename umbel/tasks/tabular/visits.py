"""Finding patients with several rows in a study that leaves their id unread, and so takes the rows as independent."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from umbel.common.findings import Finding
from umbel.data.tables.checks.kinds import finding
from umbel.data.tables.dialect import column_key
from umbel.data.tables.formats.files import read_raw
from umbel.data.tables.formats.raw import Request
from umbel.data.tables.frames import find_column
from umbel.data.tables.values.meaning import Meaning
from umbel.data.tables.values.typed import typed_table
from umbel.tasks.tabular.reader import TableReader

_PERSONS = ("patient", "pat", "pt", "subject", "subj", "participant", "person", "record", "patienten")
_NUMBERS = ("id", "no", "nr", "num", "number", "nummer", "mrn")
_PATIENT_IDS = (
    *("id", "pid", "mrn", "usubjid", "patient", "subject", "participant", "study_id", "pat_mrn_id"),
    *map("".join, itertools.product(_PERSONS, ("", "_", "."), _NUMBERS)),
)
_FEWEST_PATIENTS = 15  # with fewer values the column may be a group's number
_FEWEST_REPEATS = 5
_REPEATED_SHARE = 0.05  # fewer further visits than this barely change a standard error


def repeated_patients(files: Sequence[Path], reader: TableReader) -> Iterator[Finding]:
    """Yield a finding for each column that `reader` passes over, is named like a patient's id, and repeats."""
    skipped, wanted = set(map(column_key, reader.skipped)), set(map(column_key, reader.wanted))
    unread = [key for key in _PATIENT_IDS if key in skipped or not (reader.others or key in wanted)]
    if not unread:
        return
    request = Request(
        wanted=reader.wanted,
        only=[*unread, *reader.wanted, *reader.identifier_columns],
        encoding=reader.encoding,
        sheet=reader.sheet,
        skips_twins=True,
    )
    for file in files:
        table = read_raw(file, request)
        frame, _ = typed_table(table, [Meaning(is_identifier=True)] * len(table.columns), ".")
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
