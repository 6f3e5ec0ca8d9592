"""Reading texts and their authors, from a table or from a folder with a file for each author."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from umbel.common.errors import UsageError
from umbel.tables.lines import read_csv, read_json_lines, read_lines
from umbel.tasks.folders import LITTER, name_of, visible


class Text(NamedTuple):
    """One text, with its author and the prompt that it answers. Either is empty if it wasn't asked for."""

    user: str
    text: str
    prompt: str = ""


def read_texts(path: Path, *, user_column: str, text_column: str, prompt_column: str | None = None) -> Iterator[Text]:
    """Yield the texts in the order of the files. An empty `user_column` means that a table names no authors."""
    if not path.exists():
        raise UsageError(f"task.path: {path} doesn't exist. Point it at a JSON Lines or CSV file, or at a folder.")
    if not path.is_dir():
        columns = {"user": user_column, "text": text_column, "prompt": prompt_column}
        return _in_table(path, {field: column for field, column in columns.items() if column})
    if prompt_column:
        raise UsageError(f"task.prompt_column needs a table, and {path} is a folder. Point task.path at the file.")
    return _by_author(path)


def text_lines(path: Path) -> Iterator[str]:
    """Yield each line that isn't blank. One that is a JSON string is unquoted, so it can hold line breaks."""
    for line in filter(None, map(str.strip, read_lines(path))):
        with contextlib.suppress(ValueError):
            line = json.loads(line) if line.startswith('"') else line
        yield line


def _in_table(path: Path, columns: dict[str, str]) -> Iterator[Text]:
    if path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        rows = read_csv(path, list(columns.values()))
    else:
        rows = (
            (where, [_cell(record, column, field, where) for field, column in columns.items()])
            for where, record in read_json_lines(path)
        )
    for where, cells in rows:
        fields = dict(zip(columns, cells, strict=True))
        user = " ".join(fields.get("user", "").split())
        if "user" in fields and not user:
            raise UsageError(f"{where}: it names no user.")
        yield Text(user, fields.get("text", ""), fields.get("prompt", ""))


def _cell(record: dict[str, object], column: str, field: str, where: str) -> str:
    if not isinstance(value := record.get(column), str | int):
        raise UsageError(f"{where}: it has no text under {column!r}. Check task.{field}_column.")
    return str(value)


def _by_author(folder: Path) -> Iterator[Text]:
    for path in visible(folder):
        if path.is_dir() or path.name.lower() in LITTER:
            continue
        author = re.sub(r"(\.(txt|jsonl?))?(\.gz)?$", "", name_of(path), flags=re.IGNORECASE)
        if not (lines := list(text_lines(path))):
            raise UsageError(f"{path} is empty. Remove it.")
        if path.suffix.lower() in (".csv", ".tsv") or re.match(r'\{\s*"', lines[0]):
            raise UsageError(f"{path} is a table, not one author's texts. Point task.path at that file.")
        yield from (Text(author, line) for line in lines)
