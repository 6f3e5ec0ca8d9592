"""Reading texts and their authors, from a table or from a folder with a file for each author."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from umbel.common.errors import UsageError
from umbel.common.findings import settle
from umbel.data.folders import Remarks, files_below, name_of, some, without_litter
from umbel.data.tables.decoding import Decoding, find_decoding, is_hardly_western, western_finding
from umbel.data.tables.dialect import column_key
from umbel.data.tables.formats.files import FOREIGN_ENDINGS, is_delimited, read_raw
from umbel.data.tables.formats.raw import Request
from umbel.data.tables.frames import PARQUET_ENDINGS, STATISTICAL_ENDINGS, WORKBOOK_ENDINGS
from umbel.data.tables.lines import identifier, is_null, read_csv, read_json_lines, read_lines

_BINARY_ENDINGS = WORKBOOK_ENDINGS + PARQUET_ENDINGS + STATISTICAL_ENDINGS
_README = re.compile(r"(readme|licen[cs]e)(\.|$)", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"[\[(<](deleted|removed|unknown|anonymous)[\])>]", re.IGNORECASE)
_ANONYMOUS_USERS = ("anonymous", "anon", "unknown", "deleted", "deleted user", "guest", "-", "?")


class Text(NamedTuple):
    """One text, with its author and the prompt that it answers. Either is "" if no column was named for it."""

    user: str
    text: str
    prompt: str = ""


def read_texts(
    path: Path,
    *,
    user_column: str,
    text_column: str,
    prompt_column: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Iterator[Text]:
    """Yield the texts in a table or a folder of authors, in file order. A `user_column` of "" means no authors."""
    if not path.exists():
        raise UsageError(
            f"task.path: {path} doesn't exist. Point it at a JSON Lines file, at a table or at a folder.",
            code="no-such-file",
        )
    if not path.is_dir():
        columns = {"user": user_column, "text": text_column, "prompt": prompt_column}
        return _read_table(path, {field: column for field, column in columns.items() if column}, encoding, sheet)
    if prompt_column:
        raise UsageError(
            f"task.prompt_column needs a table, and {path} is a folder. Point task.path at the file.", code="idle-key"
        )
    return _read_author_files(path, encoding)


def plain_lines(path: Path, encoding: str | None = None) -> list[str]:
    """Return the lines of a file of plain text, which is Unicode, Western European or in the named `encoding`."""
    decoding = find_decoding(path, encoding)
    lines = list(read_lines(path, encoding=decoding.codec))
    _confirm_decoding(path, decoding, lines)
    return lines


def text_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's non-blank lines, one text each. A JSON string is decoded, so that a text can hold newlines."""
    for line in filter(None, map(str.strip, plain_lines(path, encoding))):
        with contextlib.suppress(ValueError):
            line = json.loads(line) if line.startswith('"') else line
        yield line


def _confirm_decoding(path: Path, decoding: Decoding, texts: Iterable[str]) -> None:
    """Show the accented words of a file that was taken to be cp1252, and refuse it if they look garbled."""
    if decoding.is_inferred and (accented := [text for text in texts if not text.isascii()]):
        garbled = list(filter(is_hardly_western, accented))
        finding = western_finding(path, garbled or accented, stops=False)
        if garbled:  # the model would learn the garbled words
            raise UsageError(str(finding), code=finding.code)
        settle([finding], ())


def _is_json_lines(path: Path, encoding: str | None) -> bool:
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(".txt"):  # Excel gives this ending to a table with tabs
        lines = read_lines(path, encoding=find_decoding(path, encoding).codec, errors="mark")
        return next(filter(None, map(str.strip, lines)), "").startswith("{")
    return not name.endswith((".csv", ".tsv", *_BINARY_ENDINGS, *FOREIGN_ENDINGS))


def _rows(
    path: Path, columns: dict[str, str], encoding: str | None, sheet: str | None
) -> Iterator[tuple[str, Sequence[object]]]:
    """Yield the rows of a table in any format, each as its place and its cells in the named `columns`."""
    names = list(columns.values())
    if _is_json_lines(path, encoding):
        # JSON is Unicode by its standard, so no other encoding is inferred.
        decoding = find_decoding(path, encoding)
        for where, record in read_json_lines(path, encoding="utf-8" if decoding.is_inferred else decoding.codec):
            yield where, [_json_field(record, column, field, where) for field, column in columns.items()]
    elif is_delimited(path):  # row by row, which needs no library and keeps no second copy of a large corpus
        decoding = find_decoding(path, encoding)
        if decoding.is_inferred:
            _confirm_decoding(path, decoding, (cell for _, row in read_csv(path, names, decoding) for cell in row))
        yield from read_csv(path, names, decoding)
    else:
        table = read_raw(path, Request(wanted=names, only=names, encoding=encoding, sheet=sheet, are_texts=True))
        settle(table.findings, ())
        texts = {column_key(each.name): each.as_texts().fill_null("").to_pylist() for each in table.columns}
        for row, *cells in zip(table.rows.tolist(), *(texts[column_key(each)] for each in names), strict=True):
            if any(cells):
                yield f"{path}, row {row}", cells


def _read_table(path: Path, columns: dict[str, str], encoding: str | None, sheet: str | None) -> Iterator[Text]:
    remarks = Remarks()
    users = set()
    for where, cells in _rows(path, columns, encoding, sheet):
        fields = dict(zip(columns, cells, strict=True))
        if (user := identifier(fields["user"]) if "user" in fields else "") is None:
            if fields["user"] == "":
                raise UsageError(f"{where}: it names no user.", code="no-patient")
            remarks.add("text(s) have a missing value for their user, and are left out", where, "missing-user")
        elif is_null(fields["text"]):
            remarks.add("text(s) are null, and are left out", where, "null-text")
        else:
            users.add(user)
            if user.lower() in _ANONYMOUS_USERS or _PLACEHOLDER.fullmatch(user):
                remarks.add(
                    "text(s) have a placeholder for their user, and so many people may count as one",
                    user,
                    "placeholder-user",
                )
            prompt = fields.get("prompt")
            yield Text(" ".join(user.split()), str(fields["text"]), "" if is_null(prompt) else str(prompt))
    for user in sorted(user for user in users if f"{user}.0" in users):
        remarks.add("user(s) are also spelt with .0, and count as two", user)
    remarks.warn()


def _json_field(record: dict[str, object], column: str, field: str, where: str) -> object:
    if column not in record:
        raise UsageError(
            f"{where}: it has no text under {column!r}, only {some(list(record))}. Check task.{field}_column.",
            code="missing-field",
        )
    if isinstance(value := record[column], list | dict):
        raise UsageError(
            f"{where}: {column!r} holds a list or an object, where it should hold one text.", code="bad-record"
        )
    return value


def _read_author_files(folder: Path, encoding: str | None) -> Iterator[Text]:
    """Yield the texts in a folder that has one file per author, or else one subfolder per author."""
    children = without_litter(folder)
    remarks = Remarks()
    by_folder = all(path.is_dir() or _README.match(path.name) for path in children)
    for child in children:
        if child.is_dir() != by_folder:
            remarks.add(f"entries are left out, since each author has a {'folder' if by_folder else 'file'}", child)
            continue
        author = re.sub(r"(\.(txt|jsonl?))?(\.gz)?$", "", name_of(child), flags=re.IGNORECASE)
        if _README.match(child.name):
            remarks.add("file(s) seem to be about the data, but are read as an author's", child)
        for path in files_below(child):
            if path.suffix.lower() in _BINARY_ENDINGS:
                raise _table_among_authors(path)
            if not (lines := list(text_lines(path, encoding))):
                raise UsageError(f"{path} is empty. Remove it.", code="no-data")
            if path.suffix.lower() in (".csv", ".tsv") or re.match(r'\{\s*"', lines[0]):
                raise _table_among_authors(path)
            yield from (Text(author, line) for line in lines)
    remarks.warn()


def _table_among_authors(path: Path) -> UsageError:
    return UsageError(
        f"{path} is a table, not one author's texts. Point task.path at one file that has all the rows, with a column "
        "for the user.",
        code="table-among-authors",
    )
