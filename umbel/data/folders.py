"""Listing users' data folders and reporting on their contents, in the same way for every task."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from umbel.common.errors import UsageError
from umbel.common.findings import Finding, settle

_LITTER = ("thumbs.db", "desktop.ini", "dicomdir")  # Windows and scanners don't hide these with a dot
# The folders that macOS's archives, Windows's drives and Synology's servers add.
_SYSTEM = (".", "__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "#recycle")
Part = Literal["train", "test", "val"]
_PART = re.compile(
    r"(?:.+[_ -])?(?:(train)(?:ing)?|(test)(?:ing)?|(val|dev)(?:id|idation)?)(?:[_ -]?(?:set|data|images))?"
)
_NAMED = 5


class Remarks:
    """Collects what a reader notices, so that a problem with many files is one finding, with a count and examples."""

    def __init__(self) -> None:
        self._subjects: dict[tuple[str, str, str], list[str]] = defaultdict(list)

    def add(self, remark: str, subject: object, code: str = "", remedy: str = "") -> None:
        """Record that `remark` applies to `subject`, such as a file, to be shown later with the others like it."""
        self._subjects[remark, code, remedy].append(str(subject))

    def findings(self, stopping: Collection[str] = ()) -> Iterator[Finding]:
        """Yield one finding for each kind of remark. Those whose code is in `stopping` stop the run."""
        for (remark, code, remedy), subjects in self._subjects.items():
            found = f"{len(subjects)} {remark}: {some(list(dict.fromkeys(subjects)))}."
            yield Finding(code=code, found=found, remedy=remedy, stops=code in stopping)

    def settle(self, stopping: Collection[str], accepted: Collection[str] | None, *, telling: bool = True) -> None:
        """Raise for the remarks whose code is in `stopping` and not `accepted`, and if `telling` log the others.

        `accepted` is `task.accept`. It is None in a stored run that began without the checks, which nothing stops.
        """
        findings = list(self.findings(() if accepted is None else stopping))
        if telling or any(each.stops and not each.is_accepted(accepted or ()) for each in findings):
            settle(findings, accepted or ())

    def warn(self) -> None:
        settle(self.findings(), ())


def some(names: Sequence[object]) -> str:
    """Format names for a message: the first five, and a count of the rest, as in "a, b, c, d, e and 3 more"."""
    listed = ", ".join(map(str, names[:_NAMED]))
    return f"{listed} and {len(names) - _NAMED} more" if len(names) > _NAMED else listed


def spelt_alike(names: Iterable[str]) -> list[str]:
    """Return the names that differ from another one only in letter case or spaces."""
    plain = {name: " ".join(name.casefold().split()) for name in set(names)}
    counts = Counter(plain.values())
    return sorted((name for name in plain if counts[plain[name]] > 1), key=lambda name: (plain[name], name))


def contents(folder: Path) -> str:
    """Return a sentence that lists what a folder holds, to end an error about an unexpected layout."""
    names = [f"{name_of(path)}/" if path.is_dir() else name_of(path) for path in visible(folder)]
    return f"It holds {some(names)}." if names else "It is empty."


def unreadable(path: Path, error: Exception) -> UsageError:
    return UsageError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.", code="unreadable-file")


def part_named(name: str) -> Part | None:
    """Return the split that a folder's or file's name stands for, or None. "Training" and "seg_train" give "train"."""
    if match := _PART.fullmatch(name.lower()):
        return "train" if match[1] else "test" if match[2] else "val"
    return None


def visible(folder: Path) -> list[Path]:
    """List `folder` in the same order on every machine, without hidden files and the system's own folders."""
    try:
        return sorted((path for path in folder.iterdir() if not path.name.startswith(_SYSTEM)), key=name_of)
    except OSError as error:
        raise unreadable(folder, error) from None


def without_litter(folder: Path) -> list[Path]:
    """List a folder in a fixed order, without hidden files, system folders, or index files such as Thumbs.db."""
    return [path for path in visible(folder) if path.name.lower() not in _LITTER]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def subfolder(folder: Path, *names: str) -> Path | None:
    """Return the subfolder that has the earliest of the candidate `names`, in any letter case, or None."""
    found = {path.name.lower(): path for path in reversed(subfolders(folder))}
    return next((found[name.lower()] for name in names if name.lower() in found), None)


def files_below(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in visible(path):
            yield from files_below(child)
    elif path.name.lower() not in _LITTER:
        yield path


def name_of(path: Path) -> str:
    return unicodedata.normalize("NFC", path.name)  # macOS stores accents apart from their letters


def folders_between(root: Path, file: Path) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFC", part) for part in file.parts[len(root.parts) : -1])
