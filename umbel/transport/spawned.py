"""The program of a `spawn` worker. Its arguments are the descriptors of its two pipes and of its reply buffer."""

import mmap
import sys
from multiprocessing.connection import Connection

from umbel.common.preload import preload

if __name__ == "__main__":
    preload("umbel.transport.worker")
    from umbel.transport.worker import work

    pipe = Connection(int(sys.argv[1]))
    work(pipe, mmap.mmap(int(sys.argv[2]), 0), int(sys.argv[3]), pipe.recv(), None)
