"""Keeping freed memory in the process, where a simulation will ask for it again a moment later."""

import ctypes
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_KEPT = 32 << 20  # glibc allows no more


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed tensors, and not return it to the system at once.

    Training frees and allocates the same few megabytes in every step, and each page that comes back from the system
    costs a fault. A process's peak stays as it was, and no result changes. The setting lasts for the whole process.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):  # only glibc has it
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
            libc.mallopt(_M_TRIM_THRESHOLD, 4 * _LARGEST_KEPT)
