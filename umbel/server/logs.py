"""Reading a run's logs, and holding them against the sizes that its checkpoint has committed."""

import codecs
import json
from pathlib import Path

from umbel.common.errors import UsageError
from umbel.common.storage.run_status import Record


def read_lines(path: Path, size: int | None = None) -> list[Record]:
    """Parse a JSON Lines file. An unfinished last line is left out: it may be growing."""
    return _parsed(path, path.read_bytes()[:size] if path.exists() else b"")


def committed_part(path: Path, size: int, last_round: int) -> bytes:
    """Return a log's lines up to the checkpoint, which counted `size` bytes, or refuse a log that has been changed.

    What an editor does unasked is undone: a byte-order mark, Windows' line ends, and a last line without its end.
    """
    if not size:
        return b""
    content = path.read_bytes() if path.exists() else b""
    content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    content += b"\n" * (len(content) == size - 1)
    kept = content[:size]
    if len(kept) < size or not kept.endswith(b"\n") or not _ends_at(path, kept, content[size:], last_round):
        raise UsageError(
            f"{path} is missing, or was changed after round {last_round} was saved. Restore it from a copy, or start "
            "a new run from this one's model with --set start_from=FOLDER."
        )
    return kept


class Tail:
    """Reads the lines that a JSON Lines file gains from now on."""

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
    """Return whether cutting off `rest` leaves the rounds up to the checkpoint's, and takes nothing of them."""
    if path.suffix == ".csv":
        return not rest or f"{last_round + 1},".encode().startswith(rest[: rest.find(b",") + 1] or rest.strip())
    lines = _parsed(path, kept)
    return path.name != "metrics.jsonl" or [line.get("round") for line in lines] == list(range(1, last_round + 1))


def _parsed(path: Path, content: bytes) -> list[Record]:
    try:
        lines = [json.loads(line) for line in content.split(b"\n")[:-1] if line.strip()]
    except (ValueError, RecursionError):
        raise UsageError(f"{path} has a line that is not JSON. Restore it from a copy.") from None
    if not all(isinstance(line, dict) for line in lines):
        raise UsageError(f"{path} has a line that Umbel didn't write. Restore it from a copy.")
    return lines
