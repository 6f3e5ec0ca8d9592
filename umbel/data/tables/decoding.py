"""Finding a text file's encoding, and telling the user when it had to be inferred."""

import codecs
import contextlib
import gzip
import itertools
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from umbel.common.errors import UsageError
from umbel.common.findings import Finding
from umbel.data.folders import some, unreadable

MAX_UNPACKED_BYTES = 4 << 30
UNDECODED = "\ufdd0"  # marks bytes that a codec lacks. Unicode reserves it for such use, so no text has it.
MARK_ERRORS = "umbel-mark"  # the error handler that writes that mark
codecs.register_error(MARK_ERRORS, lambda error: (UNDECODED, error.end))
_BLOCK_BYTES = 1 << 20
_SAMPLE_LINES = 1000
_ACCENTED_WORD = re.compile(r"\b\w{0,30}[^\x00-\x7f]\S{0,30}")
# What cp1252 makes of UTF-8's accented letters, and of a word in another script, such as Cyrillic or Japanese.
_GARBLED = re.compile("[\xc2\xc3][\xa1-\xbf\u0178\u2013\u201e\u0153\u2030]|[\xc0-\xff]{3}|[\xa1-\xff]{4}")
# What it makes of Turkish, Polish and Czech letters. Icelandic has some of these honestly.
_MISSPELT = re.compile("[a-z][\xf0\xfd\xfe]|[a-z][\xb3\xb9\xbe\xbf\xec\xf9][a-z]")


class Decoding(NamedTuple):
    """How a text file is decoded. `is_inferred` says that the file is no Unicode, and that nobody named a codec."""

    codec: str
    is_inferred: bool = False


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a file for its bytes, which are unpacked if it is gzipped. A failure to read raises `UsageError`."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise unreadable(path, error) from None


def blocks_of(path: Path) -> Iterator[bytes]:
    """Yield a file's unpacked bytes, a block at a time, and refuse a file that exceeds `MAX_UNPACKED_BYTES`."""
    with opened(path) as file:
        for count, block in enumerate(iter(lambda: file.read(_BLOCK_BYTES), b""), 1):
            require_small(path, count * _BLOCK_BYTES)
            yield block


def require_small(path: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise UsageError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB. Split it.", code="too-large")


def find_decoding(path: Path, encoding: str | None) -> Decoding:
    """Return how to decode a file, given the user's `task.encoding`.

    A file that is valid Unicode is read so whatever `encoding` says, because one setting serves all the files of a
    folder, and later the file for `umbel predict`. Any other file is taken to be cp1252, Excel's own in the West.
    """
    from charset_normalizer import from_bytes

    if encoding is not None:
        try:
            "".encode(encoding)
        except (LookupError, ValueError):
            raise UsageError(
                f"task.encoding: {encoding!r} is no encoding. Give a name such as cp1251.", code="unknown-encoding"
            ) from None
    raw = b"".join(blocks_of(path))
    # The library's score is for prose, and a table is none: it would decline a French one whose only word is "décédé",
    # and prefer cp1252 for some in UTF-8. So every valid reading is let through, and Unicode comes first.
    readings = from_bytes(
        raw, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf, preemptive_behaviour=False
    )
    valid = {name for reading in readings for name in reading.could_be_from_charset}
    if "utf_16" in valid:
        return Decoding("utf-16")
    if "utf_8" in valid and not (encoding and (raw.isascii() or 0 in raw)):
        return Decoding("utf-8")
    return Decoding(encoding or "cp1252", is_inferred=encoding is None)


def undecodable(where: str, codec: str) -> UsageError:
    expected = "UTF-8 or cp1252" if codec == "cp1252" else codec.upper()
    return UsageError(
        f"{where}: this is not {expected}. Name the file's encoding, as in task.encoding = 'cp1251', or save it "
        "as UTF-8.",
        code="not-utf-8",
    )


def western_finding(path: Path, texts: Iterable[str], *, stops: bool) -> Finding:
    """Return the finding for a file that was taken to be cp1252, which shows the accented words of its `texts`."""
    accented = list(itertools.islice((text for text in texts if not text.isascii()), _SAMPLE_LINES))
    words = [word for text in accented for word in _ACCENTED_WORD.findall(text)]
    words = sorted(dict.fromkeys(words), key=lambda word: not is_hardly_western(word))
    words = words or [text[:40] for text in accented[:1]]  # a sign such as the pound's is in no word
    return Finding(
        code="read-as-cp1252",
        where=str(path),
        found=f"It is not UTF-8, and is read as Western European (cp1252), with {some(list(map(repr, words)))}.",
        remedy='If that is right, task.encoding = "cp1252" confirms it. If not, name another, such as "cp1251".',
        stops=stops,
    )


def is_hardly_western(text: str) -> bool:
    """Return whether a text that was read as cp1252 has letters where no Western European language puts them."""
    return is_garbled(text) or _MISSPELT.search(text) is not None


def is_garbled(text: str) -> bool:
    """Return whether a text that was read as cp1252 is really UTF-8, or is in another script."""
    return _GARBLED.search(text) is not None


def can_spell(codec: str, words: Iterable[str]) -> bool:
    text = "".join(words)
    return text.encode(codec, "ignore").decode(codec) == text
