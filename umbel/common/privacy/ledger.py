"""A durable record of every noised release. It is written before the release leaves, and only ever grows."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from umbel.common.errors import UsageError
from umbel.common.files import append_synced, make_folder, write_atomic
from umbel.common.privacy.accounting import Release

LEDGER_FORMAT = 1


class LedgerError(UsageError):
    """The ledger can't be trusted, so nothing more may be released."""


class Charge(NamedTuple):
    run: str
    subject: str  # whose budget pays: a site's name, or "" for all the sites of a client-level run
    release_id: str  # charging the same release again costs nothing
    noise_multiplier: float
    sample_rate: float


class Ledger:
    """`NAME.jsonl` holds a line for each charge, and `NAME.head` the length and SHA-256 of the lines that count.

    A charge appends its lines and then replaces the head. So a crash leaves at most a tail that was never released,
    while a file that is cut, edited or deleted no longer matches its head.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._head = path, path.with_suffix(".head")
        self._lock = FileLock(path.with_suffix(".lock"))
        self._seen: set[tuple[str, str, str]] = set()
        self._counts: dict[str, dict[str, Counter[Release]]] = {}
        self._length, self._hash = 0, hashlib.sha256()
        self._refresh()  # reading needs no lock: the lines that a head counts never change

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out, and verify and take in what is on the disk."""
        make_folder(self.path.parent)
        with self._lock:
            if self._lock.lock_counter == 1:
                self._refresh()
            yield

    def holds(self, run: str, subject: str, release_id: str) -> bool:
        return (run, subject, release_id) in self._seen

    def spent(self, subject: str | None = None, *, run: str | None = None) -> Counter[Release]:
        """The releases charged to one subject or to all, in one run or in all."""
        total: Counter[Release] = Counter()
        for runs in self._counts.values() if subject is None else [self._counts.get(subject, {})]:
            for counts in runs.values() if run is None else [runs.get(run, Counter())]:
                total.update(counts)
        return total

    def subjects(self) -> list[str]:
        return list(self._counts)

    def charge(self, charges: Iterable[Charge]) -> None:
        """On return, the charges are on the disk."""
        with self.locked():
            lines = "".join(
                json.dumps(charge._asdict()) + "\n"
                for charge in charges
                if not self.holds(charge.run, charge.subject, charge.release_id)
            ).encode()
            if not lines:
                return
            if not self._head.exists():
                self._write_head(0, self._hash.hexdigest())
            with self.path.open("ab") as file:
                file.truncate(self._length)
            append_synced(self.path, lines.decode())
            after = self._hash.copy()
            after.update(lines)
            self._write_head(self._length + len(lines), after.hexdigest())
            self._take(lines)

    def _write_head(self, length: int, checksum: str) -> None:
        write_atomic(self._head, json.dumps({"format": LEDGER_FORMAT, "bytes": length, "sha256": checksum}).encode())

    def _refresh(self) -> None:
        try:
            if not (self._length or self._head.exists() or self.path.exists()):
                return
            head = json.loads(self._head.read_bytes())
            if head["format"] > LEDGER_FORMAT:
                raise LedgerError(f"The privacy ledger {self.path} is from a newer Umbel. Upgrade Umbel to open it.")
            lines = self.path.read_bytes()[: head["bytes"]] if head["bytes"] else b""
            if len(lines) != head["bytes"] or hashlib.sha256(lines).hexdigest() != head["sha256"]:
                raise ValueError("its checksum is wrong")
            if hashlib.sha256(lines[: self._length]).digest() != self._hash.digest():
                raise ValueError("it has lost charges since it was opened")
            self._take(lines[self._length :])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise LedgerError(
                f"The privacy ledger {self.path} is corrupt ({error}). Nothing is released until it and "
                f"{self._head.name} are restored from a copy: the count never starts again from zero."
            ) from None

    def _take(self, lines: bytes) -> None:
        for line in lines.splitlines():
            charge = Charge(**json.loads(line))
            self._seen.add((charge.run, charge.subject, charge.release_id))
            counts = self._counts.setdefault(charge.subject, {}).setdefault(charge.run, Counter())
            counts[Release(charge.noise_multiplier, charge.sample_rate)] += 1
        self._length += len(lines)
        self._hash.update(lines)
