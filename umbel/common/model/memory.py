"""Giving the memory of a large model back to the system while it is not needed."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from contextlib import suppress

from torch import Tensor

LARGE_BYTES = 64 << 20  # from this size, memory matters more than the time that it takes to touch it again


def release(tensors: Iterable[Tensor]) -> None:
    """Give up the values of `tensors`, which take no memory until they are written again, and all freed memory."""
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
