"""Reading a run's log files, and checking them against the sizes that the run's checkpoint recorded."""

import codecs
import json
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.common.storage.run_status import Record


def read_lines(path: Path, size: int | None = None) -> list[Record]:
    """Parse a JSON Lines file, or its first `size` bytes. An unfinished last line is left out, as it may be growing."""
    return _parsed(path, path.read_bytes()[:size] if path.exists() else b"")


def committed_part(path: Path, size: int, last_round: int) -> bytes:
    """Return the first `size` bytes of a log, its length at the last checkpoint, or raise if they have been changed.

    Changes that a text editor makes on saving are undone: a byte-order mark, CRLF line ends, a missing last newline.
    """
    if not size:
        return b""
    content = path.read_bytes() if path.exists() else b""
    content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    if len(content) == size - 1:
        content += b"\n"
    kept = content[:size]
    if len(kept) < size or not kept.endswith(b"\n") or not _ends_at(path, kept, content[size:], last_round):
        raise UsageError(
            f"{path} is missing, or was changed after round {last_round} was saved. Restore it from a copy, or start "
            "a new run from this one's model with --set start_from=FOLDER.",
            code="damaged-file",
        )
    return kept


class Tail:
    """Follows a growing JSON Lines file, as `tail -f` does. Lines that the file already has are skipped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last = b""  # the line that ends at the offset
        self._offset = 0
        self.new_lines()

    def new_lines(self) -> list[Record]:
        """Return the new lines, or all of them if the file was cut back past the last one that was read."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._offset = file.seek(0)
                self._last = b""
            content = file.read()
        content = content[: content.rfind(b"\n") + 1]
        self._offset += len(content)
        self._last = content[content.rfind(b"\n", 0, -1) + 1 :] or self._last
        return _parsed(self._path, content)


def _ends_at(path: Path, kept: bytes, rest: bytes, last_round: int) -> bool:
    """Return whether a log that is cut into `kept` and `rest` has been cut just after round `last_round`'s lines."""
    if path.suffix == ".csv":
        return not rest or f"{last_round + 1},".encode().startswith(rest[: rest.find(b",") + 1] or rest.strip())
    lines = _parsed(path, kept)
    return path.name != "metrics.jsonl" or [line.get("round") for line in lines] == list(range(1, last_round + 1))


def _parsed(path: Path, content: bytes) -> list[Record]:
    try:
        lines = [json.loads(line) for line in content.split(b"\n")[:-1] if line.strip()]
    except (ValueError, RecursionError):
        raise UsageError(f"{path} has a line that is not JSON. Restore it from a copy.", code="damaged-file") from None
    if not all(isinstance(line, dict) for line in lines):
        raise UsageError(f"{path} has a line that Umbel didn't write. Restore it from a copy.", code="damaged-file")
    return lines
