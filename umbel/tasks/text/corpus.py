"""Reading each user's words, from a table or from a folder with a file for each user."""

import re
import sys
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.tables.lines import read_lines
from umbel.tasks.texts import read_texts

UNKNOWN = "<unk>"
END = "<end>"


def words_of(text: str) -> list[str]:
    return [sys.intern(word) for word in _word().findall(text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))]


def read_corpus(path: Path, *, user_column: str, text_column: str) -> dict[str, list[str]]:
    """Return each user's words in order, with `END` after each text. A user who wrote no word has an empty list."""
    users: dict[str, list[str]] = defaultdict(list)
    for user, text, _ in read_texts(path, user_column=user_column, text_column=text_column):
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
