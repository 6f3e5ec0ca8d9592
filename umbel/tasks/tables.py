"""Reading users' tables row by row. Each row comes with its file and line, for errors."""

import codecs
import csv
import gzip
import io
import itertools
import json
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic

MAX_LINE_BYTES = 16 << 20


def read_lines(path: Path, *, limit: int = MAX_LINE_BYTES) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, gzipped or not and with any line ends. Accents are composed (NFC)."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for number, raw in enumerate(iter(lambda: file.readline(limit + 1), b""), 1):
                if len(raw) > limit:
                    raise UsageError(f"{path}, line {number}: it is longer than {limit >> 20} MiB. Split it.")
                try:
                    text = raw.removeprefix(codecs.BOM_UTF8).decode()
                except UnicodeDecodeError:
                    raise UsageError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.") from None
                yield from io.StringIO(unicodedata.normalize("NFC", text), newline=None)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.") from None


def read_csv(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's file and line, and its cells in `columns`.

    The header may have any case and spacing, and the delimiter is found from it.
    """
    lines = read_lines(path)
    above = 0
    while not (first := next(lines, "end")).strip(",;\t \n"):
        above += 1
    delimiter = max(",;\t|", key=first.count)
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    csv.field_size_limit(MAX_LINE_BYTES)
    try:
        header = [_column_key(name) for name in next(reader)]
        for column in columns:
            if header.count(_column_key(column)) != 1:
                raise UsageError(f"{path}, line {above + 1}: the header needs one column named {column!r}.")
        places = [header.index(_column_key(column)) for column in columns]
        for row in reader:
            where = f"{path}, line {above + reader.line_num}"
            cells = [cell.strip() for cell in row]
            if any(cells):
                if len(cells) <= max(places) or any(cells[len(header) :]):
                    raise UsageError(f"{where}: it has {len(cells)} cells, and the header has {len(header)}.")
                yield where, [cells[place] for place in places]
    except csv.Error as error:
        raise UsageError(f"{path}, line {above + reader.line_num}: this is not valid CSV ({error}).") from None


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for where, value in read_json_values(path):
        if not isinstance(value, dict):
            raise UsageError(f"{where}: each line must be one JSON object, in braces.")
        yield where, value


def read_json_values(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                # An escaped accent is composed only once it is unescaped.
                plain = json.dumps(json.loads(line), ensure_ascii=False) if "\\u03" in line else line
                value = json.loads(unicodedata.normalize("NFC", plain))
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is too large")
                raise UsageError(
                    f"{path}, line {number}: this is not JSON ({reason}). Write one record on each line."
                ) from None
            yield f"{path}, line {number}", value


def write_json_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> Path:
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    write_atomic(path, text.encode(errors="backslashreplace"))
    return path


def _column_key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())
