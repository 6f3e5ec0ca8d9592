"""Reading CSV and JSON Lines row by row, without pandas. Each row comes with its file and line, for error messages."""

import codecs
import csv
import gzip
import io
import itertools
import json
import math
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.data.folders import unreadable
from umbel.data.tables.dialect import Header, column_key, find_header

MAX_LINE_BYTES = 16 << 20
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


def read_lines(path: Path, *, limit: int = MAX_LINE_BYTES) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, gzipped or not and with any line ends. Accents are composed (NFC)."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for number, raw in enumerate(iter(lambda: file.readline(limit + 1), b""), 1):
                if len(raw) > limit:
                    raise UsageError(
                        f"{path}, line {number}: it is longer than {limit >> 20} MiB. Split it.", code="too-large"
                    )
                if number == 1 and 3 * raw.count(0) >= len(raw):  # UTF-16 without a BOM can be valid UTF-8
                    raise UsageError(
                        f"{path}, line 1: this is not UTF-8, but perhaps UTF-16. Save the file as UTF-8.", code="utf-16"
                    )
                try:
                    text = raw.removeprefix(codecs.BOM_UTF8).decode()
                except UnicodeDecodeError:
                    raise UsageError(
                        f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.", code="not-utf-8"
                    ) from None
                yield from io.StringIO(unicodedata.normalize("NFC", text), newline=None)
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from None


def read_csv(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield a CSV or TSV file's rows, each as its place ("FILE, line N") and its cells in the named `columns`.

    The header may have any case and spacing, and a title above it. Its repeats in concatenated files are skipped.
    """
    header = find_header(path, read_lines(path), columns)
    keys = [column_key(name) for name in header.names]
    places = [keys.index(column_key(column)) for column in columns]
    first = header.above + 1
    csv.field_size_limit(MAX_LINE_BYTES)
    quoting: Any = csv.QUOTE_NONE if _is_plain_tsv(path, header) else csv.QUOTE_MINIMAL
    lines = itertools.islice(read_lines(path), first, None)
    spaces = header.separator != "\t"
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=spaces, strict=True, quoting=quoting)
    try:
        for row in reader:
            where = f"{path}, line {first + reader.line_num}"
            cells = [cell.strip() for cell in row]
            if any(cells) and (len(keys) < 2 or list(map(column_key, cells)) != keys):
                if len(cells) <= max(places) or any(cells[len(keys) :]):
                    raise UsageError(
                        f"{where}: it has {len(cells)} cells, and the header has {len(keys)}.", code="ragged-row"
                    )
                yield where, [cells[place] for place in places]
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {first + reader.line_num}: this is not valid CSV ({error}). Check its quotes.",
            code="invalid-csv",
        ) from None


def _is_plain_tsv(path: Path, header: Header) -> bool:
    """Return whether to read a TSV file without CSV quoting: every line is a whole row, and some quote is malformed."""
    if header.separator != "\t":
        return False
    stray = False
    for line in itertools.islice(read_lines(path), header.above + 1, None):
        cells = line.rstrip("\n").split("\t")
        if line.strip() and len(cells) != len(header.names):
            return False
        stray = stray or any(cell.startswith('"') and not _QUOTED.fullmatch(cell.strip()) for cell in cells)
    return stray


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a JSON Lines file's objects, each after its place ("FILE, line N")."""
    for number, line in enumerate(read_lines(path), 1):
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
