"""Reading a table file by its format."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from umbel.common.errors import UmbelError, UsageError
from umbel.common.findings import Finding
from umbel.data.folders import unreadable
from umbel.data.tables.decoding import opened
from umbel.data.tables.dialect import column_key
from umbel.data.tables.formats.delimited import read_delimited
from umbel.data.tables.formats.parquet import read_parquet
from umbel.data.tables.formats.raw import RawColumn, RawTable, Request
from umbel.data.tables.formats.statistical import read_statistical
from umbel.data.tables.formats.workbook import read_workbook
from umbel.data.tables.frames import PARQUET_ENDINGS, STATISTICAL_ENDINGS

_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_MARKUP_STARTS = (b"<?xml", b"<html", b"<!doctype", b"<table", b"mime-version")
FOREIGN_ENDINGS = (".ods", ".xlsb", ".numbers", ".docx", ".pdf", ".zip", ".rds", ".rdata", ".mdb", ".accdb")


def read_raw(path: Path, request: Request) -> RawTable:
    """Read the requested columns of a table file. A file that is damaged in any way raises `UsageError`."""
    read = _reader_of(path)
    try:
        table = read(path, request)
    except (UmbelError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        # The libraries raise errors of every type for damaged bytes, and a panic in Rust is not even an `Exception`.
        raise unreadable(path, Exception(f"it is damaged, or not in the format of its name ({error})")) from error
    if request.skips_twins:
        counts = Counter(column_key(each.name) for each in table.columns)
        table = replace(table, columns=[each for each in table.columns if counts[column_key(each.name)] == 1])
    return _with_plain_names(table)


def is_delimited(path: Path) -> bool:
    return _reader_of(path) is read_delimited


def _reader_of(path: Path) -> Callable[[Path, Request], RawTable]:
    """Choose a file's reader. A workbook is known by its first bytes, since many systems name a text export .xls."""
    suffix = path.suffix.lower()
    with opened(path) as file:
        start = file.read(64)
    if suffix in FOREIGN_ENDINGS or start.lstrip(b"\xef\xbb\xbf \r\n").lower().startswith(_MARKUP_STARTS):
        raise UsageError(
            f"{path} has a format that Umbel doesn't read. Save it as .xlsx or as CSV.", code="unknown-format"
        )
    if suffix in PARQUET_ENDINGS:
        return read_parquet
    if suffix in STATISTICAL_ENDINGS:
        return read_statistical
    if start.startswith(_WORKBOOK_STARTS) or suffix in (".xlsx", ".xlsm"):
        return read_workbook
    return read_delimited


def _with_plain_names(table: RawTable) -> RawTable:
    """Put each name on one line, leave out the columns that have none, and refuse two columns of one name."""
    columns: dict[str, RawColumn] = {}
    unnamed = 0
    for column in table.columns:
        name = " ".join(column.name.split())
        if not name:
            unnamed += bool(column.filled().any())
        elif column_key(name) in columns:
            raise UsageError(
                f"{table.path} has two columns named {name!r}. Rename one, or list the name in task.ignore.",
                code="repeated-column",
            )
        else:
            columns[column_key(name)] = column if name == column.name else replace(column, name=name)
    findings = list(table.findings)
    if unnamed:
        found = f"{unnamed} column(s) have no name, and are left out."
        findings.append(Finding(code="unnamed-column", where=str(table.path), found=found))
    return replace(table, columns=list(columns.values()), findings=findings)
