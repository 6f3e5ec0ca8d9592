"""Reading a set of files as they all were at one moment, while other processes go on writing them.

Umbel either replaces a file by renaming a new one over it, or appends to it. So an open file keeps its first bytes
whatever happens next, and a set of open files with their sizes is a snapshot. It is of one moment if a second look
finds every file as the first did. It is then what a crash at that moment would have left, which a run resumes from.
"""

import os
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from umbel.common.errors import RunError

_PATIENCE_SECONDS = 60
_PAUSE_SECONDS = 0.02

Listing = Callable[[], Mapping[str, Path]]


@contextmanager
def snapshot(listing: Listing) -> Iterator[dict[str, tuple[IO[bytes], int]]]:
    """Yield the files that `listing` returns, under the same names, each open and with the size that counts."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    end = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < end:
        with ExitStack() as stack:
            files = None
            with suppress(FileNotFoundError):  # a file went away between the listing and the look at it
                files = _open_if_steady(listing, stack)
            if files is not None:
                yield files
                return
        time.sleep(_PAUSE_SECONDS)
    raise RunError(
        f"The coordinator's files kept changing for {_PATIENCE_SECONDS} s. Try again, or stop `umbel serve` first.",
        code="backup-unsteady",
    )


def _open_if_steady(listing: Listing, stack: ExitStack) -> dict[str, tuple[IO[bytes], int]] | None:
    files = {name: stack.enter_context(path.open("rb")) for name, path in listing().items()}
    first = {name: os.fstat(file.fileno()) for name, file in files.items()}
    second = {name: path.stat() for name, path in listing().items()}
    if _identities(first) != _identities(second):
        return None
    return {name: (file, first[name].st_size) for name, file in files.items()}


def _identities(found: Mapping[str, os.stat_result]) -> dict[str, tuple[int, int, int]]:
    return {name: (each.st_ino, each.st_size, each.st_mtime_ns) for name, each in found.items()}
