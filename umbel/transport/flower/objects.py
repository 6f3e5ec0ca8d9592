"""A faster store for the SuperLink's message contents. It uses Flower's internals."""

import contextlib
import shutil
import threading
from pathlib import Path

from flwr.supercore.inflatable.inflatable_object import get_object_id
from flwr.supercore.inflatable.inflatable_utils import validate_object_content
from flwr.supercore.object_store.sql_object_store import SqlObjectStore
from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

_LARGE_BYTES = 1 << 18
_IN_A_FILE = b"in a file"  # no valid object has this content
_SWEEP_SECONDS = 1


class FileObjectStore(SqlObjectStore):
    """An object store that keeps each large object in a file, with only a placeholder row in the SQLite database.

    SQLite writes a large value up to four times between inserting and deleting it, and blocks other writers meanwhile.
    """

    def __init__(self, database_path: str) -> None:
        super().__init__(database_path, verify=False)  # `put` verifies
        self.folder = Path(f"{make_url(self.database_url).database}-objects")
        self.closed = threading.Event()  # set this to stop the thread that removes unused files

    def initialize(self, log_queries: bool = False) -> list[str]:
        """Set up an empty store. Old objects' runs ended with the last SuperLink, and their files may be truncated."""
        shutil.rmtree(self.folder, ignore_errors=True)
        tables = super().initialize(log_queries)
        self.clear()
        self.folder.mkdir(mode=0o700, exist_ok=True)
        threading.Thread(target=self._keep_sweeping, daemon=True).start()
        return tables

    def put(self, object_id: str, object_content: bytes) -> None:
        if object_id != get_object_id(object_content):
            raise ValueError(f"The content of object {object_id} has another hash.")
        validate_object_content(object_content)
        if len(object_content) < _LARGE_BYTES:
            super().put(object_id, object_content)
            return
        with self._mutation_session():  # nobody sees the row before its file is whole
            super().put(object_id, _IN_A_FILE)
            partial = self.folder / "partial"  # `write_atomic` would wait for the disk while it holds the lock
            try:
                partial.write_bytes(object_content)
                partial.replace(self.folder / object_id)
            finally:
                partial.unlink(missing_ok=True)  # on a full disk a leftover file would hold the last free bytes

    def get(self, object_id: str) -> bytes | None:
        content = super().get(object_id)
        if content != _IN_A_FILE:
            return content
        try:
            return (self.folder / object_id).read_bytes()
        except FileNotFoundError:  # the object was deleted a moment ago
            return None

    def sweep(self) -> None:
        """Remove the files of deleted objects. `delete` can't do so, since its transaction may still be rolled back."""
        unused = [path for path in self.folder.iterdir() if path.name not in self]
        if not unused:
            return
        with self._mutation_session():
            for path in unused:
                if path.name not in self:  # the object may have been stored again before the lock was taken
                    path.unlink(missing_ok=True)

    def _keep_sweeping(self) -> None:
        while not self.closed.wait(_SWEEP_SECONDS):
            with contextlib.suppress(OSError, SQLAlchemyError):
                self.sweep()
