"""Making a round's files durable on the disk, either before the next round starts or while that one trains."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from umbel.common.storage.files import (
    TEMPORARY_SUFFIX,
    PendingSyncs,
    make_private_folder,
    remove_leftovers,
    replace_synced,
)


class Commits:
    """Puts each round's checkpoint in place, and can flush the round's files to the disk in a background thread.

    With a background flush, the round's logs and model can be read at once. Its checkpoint replaces the previous one
    only when all those files are on the disk, so after a crash the run resumes from the round before.
    """

    def __init__(self, checkpoint: Path, number: int) -> None:
        """Prepare the folder of the checkpoint file. `number` is the round of the checkpoint that is there now.

        The folder holds sites' replies and simulated sites' secrets, so it is closed to other accounts. Temporary files
        that a killed process has left are removed.
        """
        make_private_folder(checkpoint.parent)
        remove_leftovers(checkpoint.parent)
        self.round = number
        self._checkpoint = checkpoint
        self._staged = checkpoint.with_name(f".{checkpoint.name}{TEMPORARY_SUFFIX}")
        self._pending: Future[None] | None = None

    @contextmanager
    def writing(self, number: int, *, overlap: bool) -> Iterator[Path]:
        """Yield the path to which the `with` block must write round `number`'s checkpoint.

        With `overlap`, the files that the block writes are flushed to the disk in the background, after it ends.
        """
        self.wait()
        if not overlap:
            yield self._checkpoint
            self.round = number
            return
        syncs = PendingSyncs()
        with syncs.collecting():
            yield self._staged
        thread = ThreadPoolExecutor(1)
        self._pending = thread.submit(self._finish, syncs, number)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Block until the last round's checkpoint is on the disk, or raise the error from writing it."""
        if self._pending:
            self._pending.result()
        self._pending = None

    def _finish(self, syncs: PendingSyncs, number: int) -> None:
        syncs.settle()
        replace_synced(self._staged, self._checkpoint)
        self.round = number
