"""Reading CSV and JSON Lines row by row, without pandas. Each row comes with its file and line, for error messages."""

import csv
import io
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.data.tables.decoding import MARK_ERRORS, UNDECODED, Decoding, can_spell, find_decoding, opened, undecodable
from umbel.data.tables.dialect import MAX_LINE_BYTES, Header, column_key, find_header, is_number

_MOST_REMEMBERED = 10_000
_PADDED_QUOTE = re.compile(r'" +(?=[,;|\t\n]|$)')
_NO_NAME = ("", "nan", "NaN", "NA", "N/A", "#N/A", "<NA>", "null", "NULL", "None", "\\N")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def is_null(value: object) -> bool:
    """Return whether a JSON value is missing: null, or the NaN that pandas writes in its place."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def identifier(value: object) -> str | None:
    """Return a cell as the id of a user, site or patient, or None for a missing value such as "NULL". 7.0 gives "7"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    name = str(value).encode(errors="replace").decode().strip()
    return None if is_null(value) or name in _NO_NAME else name


def read_lines(
    path: Path, *, encoding: str = "utf-8", errors: str = "strict", limit: int = MAX_LINE_BYTES
) -> Iterator[str]:
    """Yield the lines of a text file, gzipped or not and with any line ends. Accents are composed (NFC).

    Bytes that `encoding` lacks are refused with their line, unless `errors` is "mark", which leaves `UNDECODED` there.
    """
    with opened(path) as file:
        text = io.TextIOWrapper(file, encoding, errors=MARK_ERRORS)
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise UsageError(
                    f"{path}, line {number}: it is longer than {limit >> 20} MiB. Split it.", code="too-large"
                )
            if number == 1 and 3 * line.count("\0") >= len(line):  # UTF-16 without a BOM can be valid UTF-8
                raise UsageError(
                    f"{path}, line 1: this is no plain text. If it is UTF-16, set task.encoding to utf-16-le or "
                    "utf-16-be, or save the file as UTF-8.",
                    code="utf-16",
                )
            if errors == "strict" and UNDECODED in line:
                raise undecodable(f"{path}, line {number}", encoding)
            yield unicodedata.normalize("NFC", line.removeprefix("\ufeff"))


def read_csv(path: Path, columns: Sequence[str], decoding: Decoding | None = None) -> Iterator[tuple[str, list[str]]]:
    """Yield a CSV or TSV file's rows, each as its place ("FILE, line N") and its cells in the named `columns`.

    The header may have any case and spacing, and a title above it. Its repeats in concatenated files are skipped.
    """
    codec = (decoding or find_decoding(path, None)).codec
    header = header_of(path, codec, columns)
    keys = [column_key(name) for name in header.names]
    places = [keys.index(column_key(column)) for column in columns]
    for line, row in read_records(path, codec, header, strict=True):
        where = f"{path}, line {line}"
        cells = [cell.strip() for cell in row]
        if any(cells) and (len(keys) < 2 or list(map(column_key, cells)) != keys):
            if len(cells) <= max(places) or any(cells[len(keys) :]):
                raise UsageError(
                    f"{where}: it has {len(cells)} cells, and the header has {len(keys)}.", code="ragged-row"
                )
            if any(UNDECODED in cells[place] for place in places):
                raise undecodable(where, codec)
            yield where, [cells[place] for place in places]


def header_of(path: Path, codec: str, wanted: Collection[str], named: Collection[str] | None = None) -> Header:
    """Return a delimited file's header. If a column is not found there, a wrong encoding is reported as the cause."""
    try:
        return find_header(path, read_lines(path, encoding=codec, errors="mark"), wanted, named=named)
    except UsageError:
        if not can_spell(codec, wanted):
            raise undecodable(str(path), codec) from None
        raise


def read_records(path: Path, codec: str, header: Header, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows below a delimited file's header, each after the number of its first line.

    A quote that swallows other rows is refused. With `strict` so is text after a closing quote, which would lose its
    quotes, and a space may stand before an opening quote.
    """
    taken: list[str] = []  # the lines of the row that is being read

    def lines() -> Iterator[str]:
        for line in itertools.islice(read_lines(path, encoding=codec, errors="mark"), header.end, None):
            taken.append(line)
            yield line

    options: dict[str, Any] = {
        "delimiter": header.separator,
        "skipinitialspace": strict and header.separator != "\t",
        "quoting": csv.QUOTE_NONE if _is_plain_tsv(path, codec, header) else csv.QUOTE_MINIMAL,
    }
    first_cells: set[str] = set()
    number = header.end + 1
    try:
        for row in csv.reader(lines(), strict=strict, **options):
            if len(taken) > 1 or (row and row[-1].endswith("\n")):
                # Spaces after a closing quote do no harm.
                list(csv.reader((_PADDED_QUOTE.sub('"', line) for line in taken), strict=True, **options))
                if _are_rows(taken, header, first_cells):
                    raise csv.Error(f"it runs on to line {number + len(taken) - 1}, over other rows")
            if row and len(first_cells) < _MOST_REMEMBERED:
                first_cells.add(row[0])
            yield number, row
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {number}: a quote there is broken ({error}). Remove the quote, or export the table again.",
            code="invalid-csv",
        ) from None


def _are_rows(lines: Sequence[str], header: Header, first_cells: Collection[str]) -> bool:
    """Return whether the lines of one quoted row are really rows of their own, between two stray quotes.

    That is so if most of them have the table's width, and either have numbers where the first line has them or begin
    as an earlier row does.
    """
    first, *others = (line.replace('"', "").split(header.separator) for line in lines if line.strip())
    if len(first) < len(header.names) or len(header.names) < 2:
        return False
    numbered = [place for place, cell in enumerate(first[: len(header.names)]) if is_number(cell)]
    alike = sum(
        len(row) == len(header.names)
        and (any(is_number(row[place]) for place in numbered) or row[0] == first[0] or row[0] in first_cells)
        for row in others
    )
    return 2 * alike > len(others)


def _is_plain_tsv(path: Path, codec: str, header: Header) -> bool:
    """Return whether to read a TSV file without CSV quoting: every line is a whole row, and some quote is malformed."""
    if header.separator != "\t":
        return False
    stray = False
    for line in itertools.islice(read_lines(path, encoding=codec, errors="mark"), header.end, None):
        cells = line.rstrip("\n").split("\t")
        if line.strip() and len(cells) != len(header.names):
            return False
        stray = stray or any(cell.startswith('"') and not _QUOTED.fullmatch(cell.strip()) for cell in cells)
    return stray


def read_json_lines(path: Path, *, encoding: str = "utf-8") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a JSON Lines file's objects, each after its place ("FILE, line N")."""
    for number, line in enumerate(read_lines(path, encoding=encoding), 1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                # An escaped accent is composed only once it is unescaped.
                plain = json.dumps(json.loads(line), ensure_ascii=False) if "\\u" in line else line
                value = json.loads(unicodedata.normalize("NFC", plain))
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is too large")
                raise UsageError(
                    f"{where}: this is not JSON ({reason}). Write one record on each line.", code="invalid-json"
                ) from None
            if not isinstance(value, dict):
                raise UsageError(f"{where}: each line must be one JSON object, in braces.", code="not-a-json-object")
            yield where, value


def write_json_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> Path:
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    write_atomic(path, text.encode(errors="backslashreplace"))
    return path
