"""Writes that a crash or a full disk can't leave half done, and locks on folders."""

import csv
import errno
import fcntl
import hashlib
import io
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from filelock import FileLock, Timeout

from umbel.common.errors import UsageError

PRIVATE = 0o600  # the mode of a file that holds a secret
LOCK_NAME = ".lock"
INTERRUPT_NAME = ".interrupted"  # in a run folder, from a submitter's Ctrl-C until the run goes on
TEMPORARY_SUFFIX = ".partial"
_TEMPORARY = re.compile(rf"\.(?P<target>.+)\.\d+{re.escape(TEMPORARY_SUFFIX)}")  # the digits are a process id
_SYNC_THREADS = 8
_FORMULAS = ("=", "+", "-", "@", "\t", "\r")
_unsynced: ContextVar[set[Path] | None] = ContextVar("unsynced", default=None)
_warn_once = cache(logging.getLogger(__name__).warning)


def write_atomic(path: Path, content: bytes | Iterable[bytes | memoryview], *, mode: int = 0o666) -> None:
    """Replace the file at `path` with `content`, which is bytes or a series of chunks, and sync it to the disk.

    Any failure leaves the old file in place. Writing with the mode `PRIVATE` also removes the temporary copies of the
    file that killed writers have left, so that a secret which the new content erases is gone from those copies too.
    """
    make_folder(path.parent)
    if mode == PRIVATE:
        for other in path.parent.iterdir():
            if _target_of(other.name) == path.name:
                _remove_if_abandoned(other)
    temporary = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}")
    try:
        with _open_locked(temporary, mode) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            if _unsynced.get() is None:
                os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if (unsynced := _unsynced.get()) is not None:
        unsynced.add(path)
    _sync(path.parent)


def remove_leftovers(folder: Path) -> None:
    """Remove the temporary files that killed writers have left anywhere under `folder`, since they may hold secrets.

    A file that another process is still writing stays.
    """
    for parent, _, names in os.walk(folder):
        for name in filter(_target_of, names):
            _remove_if_abandoned(Path(parent, name))


class PendingSyncs:
    """Defers the fsync of many small files and then syncs them in parallel, which is faster than one after another.

    Until `settle` returns, a power cut may damage any of the files, so nothing durable may refer to them yet.
    """

    def __init__(self) -> None:
        self._paths: set[Path] = set()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Within the block, put off the fsyncs of files that are written, so that `settle` can do them together.

        This applies to `write_atomic` and to `append_synced(can_wait=True)`.
        """
        token = _unsynced.set(self._paths)
        try:
            yield
        finally:
            _unsynced.reset(token)

    def settle(self) -> None:
        """Sync every file and folder whose fsync was deferred."""
        if len(self._paths) <= _SYNC_THREADS:  # starting the threads would cost more than they save
            for path in self._paths:
                _sync(path)
            return
        with ThreadPoolExecutor(_SYNC_THREADS) as threads:  # a file system joins the syncs that wait at the same time
            list(threads.map(_sync, self._paths))


def replace_synced(source: Path, target: Path) -> None:
    """Rename an already synced file over `target`, and sync the folder so that the new name outlasts a power cut."""
    source.replace(target)
    _sync(target.parent)


def append_synced(path: Path, text: str, *, can_wait: bool = False) -> None:
    """Append `text` to a file and fsync it. With `can_wait`, an active `PendingSyncs` does the fsync later instead."""
    make_folder(path.parent)
    with path.open("ab") as file:
        file.write(text.encode())
        if can_wait and (unsynced := _unsynced.get()) is not None:
            unsynced.add(path)
        else:
            file.flush()
            os.fsync(file.fileno())


def make_folder(path: Path) -> None:
    """Create the folder `path` and its parents, and sync them so that they outlast a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


def make_private_folder(path: Path) -> None:
    """Create the folder `path` if need be, and let only its owner access it (mode 700)."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        _sync(path.parent)
    if path.stat().st_mode & 0o077:
        try:
            path.chmod(0o700)
        except PermissionError:
            _warn_once(f"{path} holds secrets, and is open to other users. Have its owner run: chmod 700 {path}")


def make_private_file(path: Path) -> None:
    """Create an empty file at `path` if there is none, and let only its owner access the file (mode 600).

    Use this before another program writes the file, which would otherwise take its mode from the umask.
    """
    make_folder(path.parent)
    if not path.exists():
        path.touch(PRIVATE)
    if path.is_file() and path.stat().st_mode & 0o077:
        path.chmod(PRIVATE)


@contextmanager
def exclusive(folder: Path, rival: str) -> Iterator[None]:
    """Lock `folder` against other processes for the block. The system releases the lock however this process dies.

    If the folder is locked already, the `UsageError` names `rival`, such as "Another run", as the likely holder.
    """
    try:
        make_folder(folder)
        held = FileLock(folder / LOCK_NAME).acquire(timeout=3)  # `is_held` takes the lock for a moment
    except Timeout:
        raise UsageError(f"{rival} is using {folder}. Wait for it, or stop it.", code="folder-in-use") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # no mistake of the user's, so a service manager tries again
            raise
        raise UsageError(
            f"Can't write to {folder}: {error.strerror}. Choose another place.", code="unwritable"
        ) from None
    with held:
        yield


def is_held(folder: Path) -> bool:
    """Return whether some process holds the lock that `exclusive` takes on `folder`."""
    try:
        with FileLock(folder / LOCK_NAME).acquire(timeout=0):
            return False
    except Timeout:
        return True


def unused_path(path: Path) -> Path:
    """Return `path` if it doesn't exist, or else `path` with the first free number appended."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def safe_name(name: str) -> str:
    """Escape `name`, such as a site's, so that it is safe as one file name. Different names stay different."""
    raw = name.encode(errors="surrogatepass")
    quoted = quote(raw, safe="").replace(".", "%2E")
    return quoted if len(quoted) <= 150 else f"{quoted[:100]}+{hashlib.sha256(raw).hexdigest()[:32]}"


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV text. A cell that a spreadsheet would run as a formula gets a quote in front."""

    def defused(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULAS) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(defused, row) for row in rows)
    return text.getvalue()


def csv_rows(text: str) -> list[dict[str, str]]:
    """Parse what `csv_text` wrote into a dict for each row, without the quotes that it put before formulas."""
    rows = csv.DictReader(io.StringIO(text), restval="")
    return [{key: undefused(cell) for key, cell in row.items()} for row in rows]


def undefused(cell: str) -> str:
    """Return a CSV cell without the quote that `csv_text` puts before text that looks like a formula."""
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(_FORMULAS) else cell


def _target_of(name: str) -> str | None:
    """Return the name of the file that a temporary file of `write_atomic` stands for, or None for any other file."""
    match = _TEMPORARY.fullmatch(name)
    return match["target"] if match else None


@contextmanager
def _open_locked(temporary: Path, mode: int) -> Iterator[BinaryIO]:
    """Open a temporary file for writing and lock it, so that no clean-up mistakes it for a dead writer's leftover."""
    while True:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with suppress(OSError):  # a file system without locks can still take an export or a report
                fcntl.flock(file, fcntl.LOCK_EX)
            if temporary.exists():  # another process may have removed it in the moment before the lock
                yield file
                return


def _remove_if_abandoned(temporary: Path) -> None:
    """Remove a temporary file, unless a live writer has locked the file or another account owns it."""
    with suppress(FileNotFoundError, BlockingIOError, PermissionError), temporary.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), temporary.stat()):  # or else a new write has taken the name
            temporary.unlink()
            _sync(temporary.parent)


def _sync(path: Path) -> None:
    """Flush a file or a folder to the disk, or leave that to the `PendingSyncs` that is collecting."""
    if (unsynced := _unsynced.get()) is not None:
        unsynced.add(path)
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
