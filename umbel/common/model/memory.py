"""A large model's memory: whether there is room for it, and giving it back while it is not needed."""

import ctypes
import itertools
import mmap
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil
from rich.filesize import decimal
from torch import Tensor

from umbel.common.errors import UsageError

LARGE_BYTES = 64 << 20  # from this size, memory matters more than the time that it takes to touch it again


def release(tensors: Iterable[Tensor]) -> None:
    """Return the memory of `tensors`, and all the process's freed memory, to the operating system (Linux only).

    The tensors lose their values, and take no memory until they are written again.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    for tensor in tensors:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if tensor.is_cpu and tensor.is_contiguous() and start < end:
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    with suppress(AttributeError):  # only glibc has it
        libc.malloc_trim(0)


def require_room(widths: Sequence[int], *, key: str) -> None:
    """Raise `UsageError` if the weights and gradients of an MLP with these layer widths exceed this machine's RAM."""
    needed = 8 * sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    if needed > (memory := psutil.virtual_memory().total):
        raise UsageError(
            f"{key}: that model needs {decimal(needed)}, and this machine has {decimal(memory)}. Lower it.",
            code="too-large",
        )
