"""The results behind each page that `umbel stats` has written from real sites, kept so that a site can withdraw."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from umbel.common.storage.files import PRIVATE, write_atomic
from umbel.common.storage.run_status import Record, read_json

PAGE_FORMAT = 1


class StatisticsPage(NamedTuple):
    """The file `record`, which says that a page with the result `found` of `umbel.stats` was written to `path`."""

    record: Path
    path: Path
    found: Record

    def is_at(self, path: Path) -> bool:
        """Return whether the file at `path` is this page, or a copy of it."""
        return path.is_file() and _digest(path) == self.record.stem


def keep_page(state: Path, path: Path, found: Record) -> Path:
    """Store in the coordinator's `state` the result from which the page at `path` was written. Return the file."""
    record = state / "statistics" / f"{_digest(path)}.json"
    stored = {"format": PAGE_FORMAT, "page": str(path.resolve()), "found": found}
    write_atomic(record, json.dumps(stored).encode(), mode=PRIVATE)
    return record


def kept_pages(state: Path) -> Iterator[StatisticsPage]:
    for record in sorted(state.glob("statistics/[!.]*.json")):
        stored = read_json(record)
        yield StatisticsPage(record, Path(stored["page"]), stored["found"])


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
