"""The audit trail of a coordinator or a site: which account did what, and when. docs/audit.md describes it.

The trail is `audit.jsonl` in the state folder. Each line holds its own SHA-256 and that of the line before it, so an
edit or a deletion in the middle breaks the chain. The hashes have no key: whoever can write the file can compute a new
chain, or cut off its end. Only a hash that was noted somewhere else shows that.
"""

import datetime
import fcntl
import hashlib
import json
import logging
import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from umbel.common.errors import RunError, UsageError
from umbel.common.storage.files import make_private_file, make_private_folder

logger = logging.getLogger(__name__)

TRAIL_FORMAT = 1
TRAIL_NAME = "audit.jsonl"
Entry = dict[str, Any]
_FIELDS = {"format": int, "time": str, "account": str, "action": str, "object": str, "details": dict, "hash": str}


class TrailError(RunError):
    """Raised when a line can't be added to the audit trail."""


def record(state: Path, action: str, subject: object = "", /, **details: object) -> None:
    """Add a line to the trail in the folder `state`, or raise `TrailError`. Call this before doing what it records.

    Args:
        state: The state folder of a coordinator or a site.
        action: What is done, such as "backup".
        subject: What it is done to, such as a folder or a site's name.
        **details: Further facts. A value that JSON lacks, such as a path, is stored as text.
    """
    with open_trail(state) as trail:
        trail.add(action, subject, **details)


def record_or_warn(state: Path, action: str, subject: object = "", /, **details: object) -> None:
    """Record an action that a full disk must not prevent, such as a stop. If that fails, log an error in its place."""
    try:
        record(state, action, subject, **details)
    except TrailError as error:
        message = "The action %r on %s is not recorded. %s"
        logger.error(message, action, subject, error, extra={"code": "trail-unwritable"})


class Trail:
    """A trail that this process has locked, so that no other writer comes between reading `entries` and `add`."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        file.seek(0)
        content = file.read()
        self.entries = [entry for entry in map(_parse, content.split(b"\n")) if entry]
        self._is_torn = not content.endswith(b"\n") and bool(content)  # a crash has cut the last line short

    def add(self, action: str, subject: object = "", /, **details: object) -> None:
        """Append a line, and sync it to the disk. The arguments are those of `record`."""
        entry: Entry = {
            "format": TRAIL_FORMAT,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            **_account(),
            "action": action,
            "object": str(subject),
            "details": json.loads(json.dumps(details, default=str)),
            "previous": self.entries[-1]["hash"] if self.entries else "",
        }
        entry["hash"] = _hash_of(entry)
        line = json.dumps(entry).encode() + b"\n"
        rest = b"\n" + line if self._is_torn else line
        with _as_trail_error(self._path):
            self._is_torn = True
            while rest:  # a disk that is filling up takes only a part
                rest = rest[self._file.write(rest) :]
            os.fsync(self._file.fileno())
        self._is_torn = False
        self.entries.append(entry)


@contextmanager
def open_trail(state: Path) -> Iterator[Trail]:
    """Lock the trail in the folder `state` for the block, and create it if there is none."""
    path = state / TRAIL_NAME
    with _as_trail_error(path):
        if not path.exists():
            make_private_folder(state)
            make_private_file(path)
            owner = state.stat()
            if os.geteuid() == 0 and owner.st_uid:  # or a command under sudo would lock the service out of its trail
                os.chown(path, owner.st_uid, owner.st_gid)
        make_private_file(path)  # a copy from a backup may have lost its mode
        file = path.open("a+b", buffering=0)
    with file:
        with _as_trail_error(path):
            fcntl.flock(file, fcntl.LOCK_EX)
            trail = Trail(path, file)
        yield trail


class Verified(NamedTuple):
    """The contents of a trail, and the result of checking its chain.

    Attributes:
        entries: The lines that can be read, oldest first.
        problems: A sentence on each place where the chain is broken.
        torn: The numbers of the lines that can't be read. A crash leaves such a line, and the chain passes over it.
    """

    entries: list[Entry]
    problems: list[str]
    torn: list[int]


def read_trail(state: Path) -> Verified:
    """Read the trail in the folder `state`, and check its chain. A folder without a trail has no entries."""
    path = state / TRAIL_NAME
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    except PermissionError:
        raise UsageError(
            f"Only the account that owns {state} can read its audit trail. Run this command as that account.",
            code="wrong-account",
        ) from None
    found = Verified([], [], [])
    previous = ""
    for number, line in enumerate(content.split(b"\n"), 1):
        if (entry := _parse(line)) is None:
            if line:
                found.torn.append(number)
            continue
        if entry["hash"] != _hash_of(entry):
            found.problems.append(f"Line {number} has been edited: it doesn't match its hash.")
        elif entry["format"] > TRAIL_FORMAT:
            raise UsageError(f"{path} is from a newer Umbel. Upgrade Umbel to open it.", code="newer-format")
        elif entry.get("previous") != previous:
            found.problems.append(f"A line before line {number} has been deleted, damaged, replaced or moved.")
        previous = entry["hash"]
        found.entries.append(entry)
    return found


def _parse(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(entry, dict) and all(isinstance(entry.get(name), kind) for name, kind in _FIELDS.items()):
        return entry
    return None


def _hash_of(entry: Entry) -> str:
    hashed = {name: value for name, value in entry.items() if name != "hash"}
    return hashlib.sha256(json.dumps(hashed, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _account() -> Entry:
    """Return the account of this process, from the kernel, and the one behind sudo, which only the environment says."""
    uid = os.geteuid()
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:  # a container may run under a number that has no name
        name = str(uid)
    return {"account": name, "uid": uid, "claimed_sudo_user": os.environ.get("SUDO_USER")}


@contextmanager
def _as_trail_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrailError(
            f"The audit trail {path} can't be written ({error.strerror}). Use the account that owns its folder, and "
            "see that the disk has room.",
            code="trail-unwritable",
        ) from None
