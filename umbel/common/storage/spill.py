"""Arrays on disk, so that memory doesn't grow with the data."""

import errno
import math
import os
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.common.errors import UsageError


class SpillFile:
    """A temporary file that holds arrays which would take too much memory.

    The file has no name and vanishes with this process, however the process ends, so it leaves no copy of anyone's
    data. It lies in `folder`, or else in the system's temporary folder. `remedy` is the advice for when the file can't
    be written.
    """

    def __init__(self, folder: Path | None, *, remedy: str = "Set task.cache_path") -> None:
        self._remedy = remedy
        self.folder = folder or Path(tempfile.gettempdir())
        try:
            self.file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115 (it is closed with this object)
        except OSError as error:
            raise self._problem(error) from None
        weakref.finalize(self, self.file.close)

    def put(self, array: NDArray[Any]) -> "SpilledArray":
        """Append an array to the file, and return a handle that reads the array's rows back."""
        offset = self.file.tell()
        try:
            self.file.write(np.ascontiguousarray(array).data)
            self.file.flush()
        except OSError as error:
            raise self._problem(error) from None
        return SpilledArray(self, offset, array.shape, array.dtype)

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        """Return `count` bytes from `offset` on. One system call may give fewer: on Linux, at most 2 GiB."""
        raw = np.empty(count, np.uint8)
        done = 0
        while done < count:
            got = os.preadv(self.file.fileno(), [raw[done:].data], offset + done)
            if not got:
                raise OSError(errno.EIO, f"A temporary file in {self.folder} ends {count - done} bytes early")
            done += got
        return raw

    def _problem(self, error: OSError) -> UsageError:
        return UsageError(
            f"Can't keep working data in {self.folder}: {error.strerror}. {self._remedy}.", code="unwritable"
        )


@dataclass(frozen=True)
class SpilledArray:
    """An array in a `SpillFile`. Slicing it reads those rows from the disk."""

    spill: SpillFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(len(self))
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        raw = self.spill.read(self.offset + start * row_bytes, (stop - start) * row_bytes)
        return raw.view(self.dtype).reshape(stop - start, *self.shape[1:])
