"""Reading users' folders, in the same way for every task."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from umbel.common.errors import UsageError

logger = logging.getLogger(__name__)

LITTER = ("thumbs.db", "desktop.ini", "dicomdir")  # Windows and scanners don't hide these with a dot
# The folders that macOS's archives, Windows's drives and Synology's servers add.
_SYSTEM = (".", "__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "#recycle")
Part = Literal["train", "test", "val"]
_PART = re.compile(
    r"(?:.+[_ -])?(?:(train)(?:ing)?|(test)(?:ing)?|(val|dev)(?:id|idation)?)(?:[_ -]?(?:set|data|images))?"
)
_NAMED = 5


class Remarks:
    """What a reader has to warn of. Each kind of remark becomes one warning, which counts and names its subjects."""

    def __init__(self) -> None:
        self._subjects: dict[str, list[str]] = defaultdict(list)

    def add(self, remark: str, subject: object) -> None:
        """`remark` follows the count, as in "file(s) are left out"."""
        self._subjects[remark].append(str(subject))

    def warn(self) -> None:
        for remark, subjects in self._subjects.items():
            logger.warning("%d %s: %s.", len(subjects), remark, some(list(dict.fromkeys(subjects))))


def some(names: Sequence[object]) -> str:
    """List the first few names, and count the rest."""
    return ", ".join(map(str, names[:_NAMED])) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)


def warn_of_spellings(kind: str, names: Iterable[str]) -> None:
    """Warn of the names that differ from another one only in letter case or in spaces."""
    plain = {name: " ".join(name.casefold().split()) for name in set(names)}
    counts = Counter(plain.values())
    alike = sorted((name for name in plain if counts[plain[name]] > 1), key=lambda name: (plain[name], name))
    if alike:
        logger.warning("%s are separate %s, though their names differ only in case or spaces.", some(alike), kind)


def contents(folder: Path) -> str:
    """Say what a folder holds, for an error that has said what it should hold."""
    names = [name_of(path) + "/" * path.is_dir() for path in visible(folder)]
    return f"It holds {some(names)}." if names else "It is empty."


def part_named(name: str) -> Part | None:
    """Return the part of a data set that a folder's or a file's name stands for, as `Training` does for `train`."""
    if match := _PART.fullmatch(name.lower()):
        return "train" if match[1] else "test" if match[2] else "val"
    return None


def visible(folder: Path) -> list[Path]:
    """List `folder` in the same order on every machine, without hidden files and the system's own folders."""
    try:
        return sorted((path for path in folder.iterdir() if not path.name.startswith(_SYSTEM)), key=name_of)
    except OSError as error:
        raise UsageError(f"Can't read {folder}: {error.strerror}.") from None


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def subfolder(folder: Path, *names: str) -> Path | None:
    """Return the subfolder with the first of `names` that there is, in any letter case."""
    found = {path.name.lower(): path for path in reversed(subfolders(folder))}
    return next((found[name.lower()] for name in names if name.lower() in found), None)


def files_below(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in visible(path):
            yield from files_below(child)
    elif path.name.lower() not in LITTER:
        yield path


def name_of(path: Path) -> str:
    return unicodedata.normalize("NFC", path.name)  # macOS stores accents apart from their letters


def folders_between(root: Path, file: Path) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFC", part) for part in file.parts[len(root.parts) : -1])
