"""Reading each user's words, from a table or from a folder with a file for each user."""

import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.data.texts import Text, plain_lines

UNKNOWN = "<unk>"
END = "<end>"
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"  # Persian and Sinhala spell with them

Splitter = Callable[[str], list[str]]  # splits a text into its words


def words_of(text: str, *, joined: bool = True) -> list[str]:
    """Split a text into lower-case words. A zero-width joiner is part of a word if `joined`, and otherwise ends one."""
    plain = text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return [sys.intern(word) for word in _word_pattern(joined).findall(plain)]


def has_joiners(words: Iterable[str]) -> bool:
    return any(joiner in word for word in words for joiner in _JOINERS)


def read_corpus(texts: Iterable[Text], path: Path, split: Splitter) -> dict[str, list[str]]:
    """Return each user's words in the `texts` from `path`, with `END` after each text. A user may have none."""
    users: dict[str, list[str]] = defaultdict(list)
    for user, text, _ in texts:
        words = split(text)
        users[user] += [*words, END] if words else []
    if not any(users.values()):
        raise UsageError(f"{path} holds no text.", code="no-text")
    return users


def read_vocabulary(path: Path, split: Splitter, encoding: str | None = None) -> list[str]:
    """Return the words of a word list with one on each line, skipping repeats and any ranks, counts or header."""
    lines = [words for line in plain_lines(path, encoding) if not line.startswith("<") and (words := split(line))]
    numbered = [any(map(str.isdecimal, words)) for words in lines]
    if len(lines) > 1 and all(numbered[1:]) and not numbered[0]:
        del lines[0]
    if 2 * sum(words[0].isdecimal() and len(words) > 1 for words in lines) > len(lines):
        lines = [[word for word in words if not word.isdecimal()] or words[1:] for words in lines]
    if not (words := list(dict.fromkeys(word for line in lines for word in line[:1]))):
        raise UsageError(f"task.vocabulary_path: {path} holds no words. Write one on each line.", code="no-data")
    return words


@cache
def _word_pattern(joined: bool) -> re.Pattern[str]:
    """Return the regular expression for a word. It accepts the combining marks of scripts such as Devanagari."""
    marks = "".join(filter(lambda each: unicodedata.category(each).startswith("M"), map(chr, range(0x300, 0x10000))))
    joints = rf"(?:[{_JOINERS}]+[\w{marks}]+)*" if joined else ""
    return re.compile(rf"\w[\w{marks}]*{joints}(?:'\w+)*")
