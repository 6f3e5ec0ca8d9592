"""Reading each user's words, from a table or from a folder with a file for each user."""

import logging
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.data.tables.lines import read_lines
from umbel.data.texts import read_texts

logger = logging.getLogger(__name__)

UNKNOWN = "<unk>"
END = "<end>"
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"  # Persian and Sinhala spell with them


def words_of(text: str, *, joined: bool = True) -> list[str]:
    """Return the words in lower case. Unless `joined`, a zero-width joiner parts two words."""
    plain = text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return [sys.intern(word) for word in _word(joined).findall(plain)]


def has_joiners(words: Iterable[str]) -> bool:
    return any(joiner in word for word in words for joiner in _JOINERS)


def read_corpus(path: Path, *, user_column: str, text_column: str, joined: bool = True) -> dict[str, list[str]]:
    """Return each user's words in order, with `END` after each text. A user who wrote no word has an empty list."""
    users: dict[str, list[str]] = defaultdict(list)
    hyphenated = escaped = 0
    for user, text, _ in read_texts(path, user_column=user_column, text_column=text_column):
        hyphenated += "\N{SOFT HYPHEN}" in text
        escaped += "\\n" in text
        words = words_of(text, joined=joined)
        users[user] += [*words, END] if words else []
    if not any(users.values()):
        raise UsageError(f"{path} holds no text.")
    if hyphenated:  # they can't be dropped here, since a stored run's words were cut at them
        logger.warning("%s: %d text(s) have soft hyphens (U+00AD), which cut words. Remove them.", path, hyphenated)
    if escaped:
        logger.warning("%s: %d text(s) spell a line break as \\n, whose n is read as a letter.", path, escaped)
    return users


def read_vocabulary(path: Path) -> list[str]:
    """Return the word of each line, without repeats. The list may have ranks, counts and a header."""
    lines = [words for line in read_lines(path) if not line.startswith("<") and (words := words_of(line))]
    numbered = [any(map(str.isdecimal, words)) for words in lines]
    if len(lines) > 1 and all(numbered[1:]) and not numbered[0]:
        del lines[0]
    if 2 * sum(words[0].isdecimal() and len(words) > 1 for words in lines) > len(lines):
        lines = [[word for word in words if not word.isdecimal()] or words[1:] for words in lines]
    if not (words := list(dict.fromkeys(word for line in lines for word in line[:1]))):
        raise UsageError(f"task.vocabulary_path: {path} holds no words. Write one on each line.")
    return words


@cache
def _word(joined: bool) -> re.Pattern[str]:
    """Return the pattern of a word. It adds the marks that many scripts spell with, which Python's own class lacks."""
    marks = "".join(filter(lambda each: unicodedata.category(each).startswith("M"), map(chr, range(0x300, 0x10000))))
    joints = rf"(?:[{_JOINERS}]+[\w{marks}]+)*" * joined
    return re.compile(rf"\w[\w{marks}]*{joints}(?:'\w+)*")
