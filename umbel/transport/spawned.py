"""The program of a `spawn` engine's worker. Its arguments are the descriptors of its line, tray and lifeline."""

import mmap
import sys
from multiprocessing.connection import Connection

from umbel.transport.worker import work

if __name__ == "__main__":
    line = Connection(int(sys.argv[1]))
    work(line, mmap.mmap(int(sys.argv[2]), 0), int(sys.argv[3]), line.recv(), None)
