"""Reading each user's words, from a table or from a folder with a file for each user."""

import contextlib
import json
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.tasks.folders import LITTER, name_of, visible
from umbel.tasks.tables import read_csv, read_json_lines, read_lines

UNKNOWN = "<unk>"
END = "<end>"


def words_of(text: str) -> list[str]:
    return [sys.intern(word) for word in _word().findall(text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))]


def read_corpus(path: Path, *, user_column: str, text_column: str) -> dict[str, list[str]]:
    """Return each user's words in order, with `END` after each text. A user who wrote no word has an empty list."""
    if not path.exists():
        raise UsageError(f"task.path: {path} doesn't exist. Point it at a JSON Lines or CSV file, or at a folder.")
    users: dict[str, list[str]] = defaultdict(list)
    for user, text in _by_author(path) if path.is_dir() else _in_table(path, user_column, text_column):
        words = words_of(text)
        users[user] += [*words, END] if words else []
    if not any(users.values()):
        raise UsageError(f"{path} holds no text.")
    return users


def read_vocabulary(path: Path) -> list[str]:
    """Return the first word of each line, without repeats, so that a word list with counts will do."""
    found = (words_of(line)[:1] for line in read_lines(path) if not line.startswith("<"))
    if not (words := list(dict.fromkeys(word for first in found for word in first))):
        raise UsageError(f"task.vocabulary_path: {path} holds no words. Write one on each line.")
    return words


@cache
def _word() -> re.Pattern[str]:
    """Return the pattern of a word. It adds the marks that many scripts spell with, which Python's own class lacks."""
    marks = "".join(filter(lambda each: unicodedata.category(each).startswith("M"), map(chr, range(0x300, 0x10000))))
    return re.compile(rf"\w[\w{marks}]*(?:'\w+)*")


def _in_table(path: Path, user_column: str, text_column: str) -> Iterator[tuple[str, str]]:
    columns = user_column, text_column
    if path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        rows = read_csv(path, columns)
    else:
        rows = ((where, [_cell(fields, key, where) for key in columns]) for where, fields in read_json_lines(path))
    for where, (user, text) in rows:
        if not (user := " ".join(user.split())):
            raise UsageError(f"{where}: it names no user.")
        yield user, text


def _cell(fields: dict[str, object], key: str, where: str) -> str:
    if not isinstance(value := fields.get(key), str | int):
        raise UsageError(f"{where}: it has no text under {key!r}. Check task.user_column and task.text_column.")
    return str(value)


def _by_author(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield (author, text) pairs from a file for each author. Each line is a text, plain or as a JSON string."""
    for path in visible(folder):
        if path.is_dir() or path.name.lower() in LITTER:
            continue
        author = re.sub(r"(\.(txt|jsonl?))?(\.gz)?$", "", name_of(path), flags=re.IGNORECASE)
        if not (lines := [line.strip() for line in read_lines(path) if line.strip()]):
            raise UsageError(f"{path} is empty. Remove it.")
        if path.suffix.lower() in (".csv", ".tsv") or re.match(r'\{\s*"', lines[0]):
            raise UsageError(f"{path} is a table, not one author's texts. Point task.path at that file.")
        for line in lines:
            with contextlib.suppress(ValueError):
                line = json.loads(line) if line.startswith('"') else line
            yield author, line
