"""Reading CSV and TSV files."""

import codecs
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from umbel.common.config.extras import require
from umbel.common.errors import UsageError
from umbel.data.tables.decoding import MARK_ERRORS, UNDECODED, blocks_of, find_decoding, undecodable
from umbel.data.tables.dialect import MAX_LINE_BYTES, Header, is_number
from umbel.data.tables.formats.layout import RULE, footer_finding, is_summary, table_of_sheet
from umbel.data.tables.formats.raw import RawColumn, RawTable, Request, Texts, as_mask, texts_of
from umbel.data.tables.frames import arrow
from umbel.data.tables.lines import header_of, read_records

_LINE_END = re.compile(rb"\r\n?|\n")
_ROWS_AT_ONCE = 512  # few enough that the garbage collector has little to go through
_BLOCK_BYTES_PER_COLUMN = 4096  # a block costs time for each column, so a wide table needs large blocks


def read_delimited(path: Path, request: Request) -> RawTable:
    codec, is_inferred = find_decoding(path, request.encoding)
    header = header_of(path, codec, request.wanted, request.names)
    content = bytearray()
    for text in codecs.iterdecode(blocks_of(path), codec, MARK_ERRORS):
        content += text.encode(errors="replace")
    has_undecoded = UNDECODED.encode() in content
    notes: list[int] = []
    texts = _line_by_line(content, header)
    del content
    if texts is None:
        texts = _columns_of(_even_rows(path, codec, header, notes), len(header.names))
    columns = [RawColumn(name, cells) for name, cells in zip(header.names, texts, strict=True)]
    rows = np.arange(len(texts[0])) + header.above + len(header.rows) + 1
    table = table_of_sheet(path, header, columns, rows, request)
    if has_undecoded:
        _require_decoded(table, header, codec)
    findings = [*table.findings, footer_finding(path, notes)] if notes else table.findings
    return replace(table, findings=findings, is_western=is_inferred)


def _line_by_line(content: bytearray, header: Header) -> list[Texts] | None:
    """Return the columns of a file in which each line is one whole row, or None for any other file.

    `pyarrow` reads such a file quickly. It can't be trusted with the others, since it lets a stray quote swallow rows.
    """
    ends = [match.end() for match in itertools.islice(_LINE_END.finditer(content), header.end)]
    if len(ends) < header.end or (start := ends[-1]) == len(content):
        return None
    lines = content.count(b"\n", start) + content.count(b"\r", start) - content.count(b"\r\n", start)
    if not content.endswith((b"\n", b"\r")):
        lines += 1
    reader = require("pyarrow.csv", extra="tabular")
    names = [str(place) for place in range(len(header.names))]
    block_bytes = min(max(MAX_LINE_BYTES, _BLOCK_BYTES_PER_COLUMN * len(names)), 1 << 30)
    try:
        table = reader.read_csv(
            arrow().py_buffer(content)[start:],
            reader.ReadOptions(use_threads=False, block_size=block_bytes, column_names=names),
            reader.ParseOptions(delimiter=header.separator, newlines_in_values=True, ignore_empty_lines=False),
            reader.ConvertOptions(column_types=dict.fromkeys(names, arrow().large_string())),
        )
    except arrow().ArrowInvalid:  # some row has another width
        return None
    if table.num_rows != lines or table.columns[-1][-1].as_py().endswith(("\n", "\r")):
        return None
    return [column.combine_chunks() for column in table.columns]


def _even_rows(path: Path, codec: str, header: Header, notes: list[int]) -> Iterator[Sequence[str]]:
    """Yield each row with as many cells as the header has, and add to `notes` the numbers of the footnotes' rows.

    A row of another width is refused, since its cells may have slipped into other columns. The exceptions are empty
    cells at a row's end, a rule, and text below the last row of data.
    """
    width = len(header.names)
    named = max((place for place, name in enumerate(header.names, 1) if name.strip()), default=width)
    first_note = None
    records = read_records(path, codec, header, strict=False)
    for number, (_, row) in enumerate(records, header.above + len(header.rows) + 1):
        if len(row) == width and first_note is None:
            yield row
            continue
        filled = [cell.strip() for cell in row if cell.strip()]
        fits = len(row) == width or (len(row) >= named and not "".join(row[named:]).strip() and row[named - 1].strip())
        if all(re.match(RULE, cell) for cell in filled):
            row = []
        elif (first_note or not fits) and (is_summary(filled) or not any(map(is_number, filled))):
            if first_note and fits and len(filled) == named:  # a row of data that has no number
                raise first_note
            first_note = first_note or _ragged(path, number, len(row), width)
            notes.append(number)
            row = []
        elif first_note or not fits:
            raise first_note or _ragged(path, number, len(row), width)
        yield row[:width] + [""] * (width - len(row))


def _ragged(path: Path, row: int, cells: int, width: int) -> UsageError:
    return UsageError(
        f"{path}, row {row}: it has {cells} cells, and the header has {width}. Check its separators and quotes.",
        code="ragged-row",
    )


def _columns_of(rows: Iterator[Sequence[str]], width: int) -> list[Texts]:
    blocks: list[Any] = [texts_of([])]
    while cells := list(itertools.chain.from_iterable(itertools.islice(rows, _ROWS_AT_ONCE))):
        blocks.append(texts_of(cells))
    whole = arrow().concat_arrays(blocks)
    return [whole.take(np.arange(place, len(whole), width)) for place in range(width)]


def _require_decoded(table: RawTable, header: Header, codec: str) -> None:
    """Refuse bytes that the codec lacks, but only in the columns that are read."""
    for column in table.columns:
        if UNDECODED in column.name:
            raise undecodable(f"{table.path}, line {header.above + 1}", codec)
        if len(rows := table.rows[as_mask(arrow().compute.match_substring(column.texts, UNDECODED))]) and column.name:
            raise undecodable(f"{table.path}, row {rows[0]}", codec)
