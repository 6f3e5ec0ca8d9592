"""Reading and erasing the database of a SuperLink. This uses Flower's own tables, tested on flwr 1.39."""

import contextlib
import json
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from umbel.common.errors import RunError

# The tables of messages and their contents. None outlives its SuperLink in use, so they can be emptied for all sites.
_MESSAGES = (
    "message_res",
    "message_ins",
    "task_message",
    "object_push_session_pending",
    "object_push_session_roots",
    "object_push_sessions",
    "run_objects",
    "object_children",
    "objects",
)
# The columns with what a ServerApp has logged, and with the error that ended it.
_TEXTS = (("task_logs", "log"), ("task", "details"))


def run_folders(database: Path) -> list[Path]:
    """Return the folders of all the runs that the SuperLink has started. The SuperLink may be running."""
    if not (database.exists() and database.stat().st_size):
        return []
    with _opened(database) as connection:
        configs = [json.loads(text or "{}") for (text,) in connection.execute("SELECT override_config FROM run")]
    return [Path(str(config["out"])) for config in configs if config.get("out")]


def erase_messages(database: Path, edit: Callable[[str], str]) -> None:
    """Delete every message of a SuperLink that has stopped, and pass each text that it has logged through `edit`.

    The database is then rebuilt, because SQLite leaves deleted rows in its free pages and in its write-ahead log.
    """
    if (objects := database.with_name(f"{database.name}-objects")).exists():
        shutil.rmtree(objects)
    if not (database.exists() and database.stat().st_size):
        return
    with _opened(database) as connection:
        connection.create_function("edit", 1, edit)
        with connection:
            for table in _MESSAGES:
                connection.execute(f"DELETE FROM {table}")
            for table, column in _TEXTS:
                connection.execute(f"UPDATE {table} SET {column} = edit({column})")
        connection.execute("VACUUM")
        is_busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_busy:
        raise RunError(f"Another program has {database} open. Close it, and try again.", code="database-in-use")


@contextlib.contextmanager
def _opened(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(database, timeout=60)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise RunError(
            f"{database} is damaged, or is from a Flower that Umbel doesn't know ({error}). Stop `umbel serve` and "
            "delete it. That loses only the list of past runs and of revoked keys.",
            code="unknown-database",
        ) from None
