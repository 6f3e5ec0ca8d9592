"""A script that stops its parent's child processes when the parent dies, even by SIGKILL.

The parent writes its children's process groups to the script's standard input, which closes when the parent ends. The
script imports nothing of Umbel.
"""

import contextlib
import os
import signal
import sys
import time

GRACE_SECONDS = 8


def signal_group(group: int, number: int) -> bool:
    """Send the signal `number` to a process group, and return whether the group still had a process."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
        return True
    return False


def await_group(group: int, seconds: float) -> None:
    """Wait until the process group has no process left, for at most `seconds`."""
    end = time.monotonic() + seconds
    while signal_group(group, 0) and time.monotonic() < end:
        time.sleep(0.05)


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:  # each line lists the groups that are alive now
        groups = set(map(int, line.split()))
    groups = {group for group in groups if signal_group(group, signal.SIGTERM)}
    end = time.monotonic() + GRACE_SECONDS
    for group in groups:
        await_group(group, end - time.monotonic())
        signal_group(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
