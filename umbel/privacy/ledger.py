"""The privacy ledger: an append-only record of noised releases. Each is written to disk before it is sent."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from umbel.common.errors import UsageError
from umbel.common.storage.files import append_synced, make_folder, write_atomic
from umbel.privacy.accounting import Release

LEDGER_FORMAT = 4
_NESTED_UNITS = ("example", "provider", "client")


class LedgerError(UsageError):
    """The error raised when the ledger can't be trusted, so that nothing more may be released."""


class Void(StrEnum):
    """The reasons why a ledger's total epsilon may no longer bound everything that a site has sent."""

    BARE = "bare"
    SCORES = "scores"
    REGROUPED = "regrouped"
    LOST = "lost"
    STATISTICS = "statistics"
    EXAMPLES = "examples"
    DEVICE_FAULT = "device_fault"
    REPLY_OVERRUN = "reply_seconds"
    LOAD_OVERRUN = "load_seconds"

    @classmethod
    def explain(cls, reason: str) -> str:
        """Return in words why a ledger's total epsilon is invalid, given the stored code, or that code if unknown."""
        words: dict[str, str] = {
            cls.BARE: "an update left without secret noise",
            cls.SCORES: "scores of held-out training data left",
            cls.REGROUPED: "an update was made from pooled data or from random groups of records",
            cls.LOST: "an earlier ledger was lost",
            cls.STATISTICS: "a table's statistics left without noise",
            cls.EXAMPLES: "an update hid only single examples",
            cls.DEVICE_FAULT: "one provider's records made the GPU fail",
            cls.REPLY_OVERRUN: "a reply overran policy.reply_seconds",
            cls.LOAD_OVERRUN: "loading the data overran policy.load_seconds",
        }
        return words.get(reason, reason)


class Cost(NamedTuple):
    """The settings of one noised release that decide its privacy cost, as the ledger stores them.

    A stored line may lack the fields that have defaults, so those defaults can never change.
    """

    noise_multiplier: float
    sample_rate: float
    honest: int = 0  # how many sites' noise `noise_multiplier` assumes, or 0 if the noise isn't distributed
    claimed: int = 0  # how many sites' noise this site can be sure stays secret
    unit: str = "provider"  # the unit of privacy, when a site adds the noise
    steps: int = 1
    secret_sample: bool = True  # False if the time of the reply may have shown the server who was sampled

    @property
    def release(self) -> Release:
        """The noise and sampling that give epsilon if the run's assumptions hold, such as enough honest sites."""
        return Release(self.noise_multiplier, self.sample_rate, discrete=bool(self.honest), steps=self.steps)

    def bounds(self, unit: str) -> bool:
        """Return whether this release's guarantee also covers `unit`, which must be the same unit or a smaller one.

        A guarantee for a client covers its providers and their examples, but not the other way round.
        """
        return _NESTED_UNITS.index(unit) <= _NESTED_UNITS.index(self.unit)

    def enforced(self, unit: str) -> Release:
        """Return the noise and sampling that hide a `unit` (a site, a patient or an example) in this noised update.

        Only what the site itself enforces is counted, so the result holds against a server that breaks the protocol.
        """
        noise = self.noise_multiplier * (math.sqrt(self.claimed / self.honest) if self.honest else 1)
        if unit == self.unit:
            rate = self.sample_rate if self.secret_sample else 1.0
            return self.release._replace(noise_multiplier=noise, sample_rate=rate)
        # Changing a part of a unit can reverse the unit's clipped update, which doubles the sensitivity.
        return Release(noise / 2, 1.0, discrete=bool(self.honest)) if self.bounds(unit) else Release(0.0, 1.0)


class Charge(NamedTuple):
    """One line of the ledger: a noised release, and whose budget pays for it."""

    run: str
    subject: str  # whose budget pays: a site's name, or "" for all the sites of a client-level run
    release_id: str  # charging the same release again costs nothing
    cost: Cost

    @classmethod
    def parse(cls, line: bytes) -> "Charge":
        fields = json.loads(line)
        return cls(fields.pop("run"), fields.pop("subject"), fields.pop("release_id"), Cost(**fields))

    def line(self) -> str:
        names = {"run": self.run, "subject": self.subject, "release_id": self.release_id}
        return json.dumps(names | self.cost._asdict()) + "\n"


class Ledger:
    """The privacy spent so far, kept in two files so that damage is detected.

    `NAME.jsonl` holds a line for each charge, and `NAME.head` the length and SHA-256 of the committed lines. A charge
    appends its lines and then replaces the head. So a crash leaves at most uncommitted lines, for a release that was
    never sent, while a file that is cut, edited or deleted no longer matches its head. The head also lists the events
    that have invalidated the total.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._head = path.with_suffix(".head")
        self._lock = FileLock(path.with_suffix(".lock"))
        self.voids: dict[str, dict[str, Any]] = {}  # by reason; none is ever taken back
        self._seen: dict[tuple[str, str], set[str]] = {}
        self._counts: dict[str, dict[str, Counter[Cost]]] = {}
        self._length = 0
        self._hash = hashlib.sha256()
        self._refresh()  # reading needs no lock, since committed lines never change

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the ledger against other processes, then verify and read what is on the disk."""
        make_folder(self.path.parent)
        with self._lock:
            if self._lock.lock_counter == 1:
                self._refresh()
            yield

    def holds(self, run: str, subject: str, release_id: str) -> bool:
        """Return whether this release has already been charged."""
        return release_id in self._seen.get((run, subject), ())

    def head(self) -> dict[str, Any]:
        """Return a summary for detecting lost records: the ledger's length, its SHA-256 and what has invalidated it."""
        head = {"format": LEDGER_FORMAT, "bytes": self._length, "sha256": self._hash.hexdigest()}
        return head | ({"void": self.voids} if self.voids else {})

    def continues(self, head: dict[str, Any]) -> bool:
        """Return whether the ledger has lost no record since `head`, an earlier result of the method of that name."""
        lines = self.path.read_bytes()[: min(head["bytes"], self._length)] if self._length else b""
        return hashlib.sha256(lines).hexdigest() == head["sha256"] and head["void"].keys() <= self.voids.keys()

    def void(self, reason: str, *, run: str, seconds: float = 0.0) -> None:
        """Mark the ledger's total epsilon as invalid for good, since the site has revealed something that it omits.

        If the reason is that a fixed time limit was overrun, `seconds` is that limit.
        """
        with self.locked():
            if reason not in self.voids or self.voids[reason]["seconds"] < seconds:
                self.voids[reason] = {"run": run, "seconds": seconds}
                self._write_head(self.head())

    def spent(self, subject: str | None = None, *, run: str | None = None) -> Counter[Release]:
        """Count the recorded noised releases by noise setting, optionally for one payer (`subject`) or one `run`."""
        total: Counter[Release] = Counter()
        for cost, count in self._costs(subject, run):
            total[cost.release] += count
        return total

    def enforced(self, unit: str) -> Counter[Release]:
        """Count all recorded releases by the noise and sampling that protect one `unit` even if the server cheats.

        `unit` is "client", "provider" or "example". Releases that hide only single examples are left out for the first
        two, whose total epsilon they invalidate, as `void_for` reports.
        """
        total: Counter[Release] = Counter()
        for cost, count in self._costs(None, None):
            if cost.unit != "example" or cost.bounds(unit):
                total[cost.enforced(unit)] += count
        return total

    def void_for(self, unit: str) -> list[str]:
        """Return any reasons why the total epsilon at the level `unit` doesn't cover all that the site sent."""
        of_examples = any(cost.unit == "example" and not cost.bounds(unit) for cost, _ in self._costs(None, None))
        return [*self.voids, Void.EXAMPLES] if of_examples else list(self.voids)

    def subjects(self) -> list[str]:
        return list(self._counts)

    def charge(self, charges: Iterable[Charge]) -> None:
        """Write these privacy costs to the ledger, skipping any already there, and return once they are on disk."""
        with self.locked():
            new = [charge for charge in charges if not self.holds(charge.run, charge.subject, charge.release_id)]
            lines = "".join(charge.line() for charge in new).encode()
            if not lines:
                return
            if not self._head.exists():
                self._write_head(self.head())
            with self.path.open("ab") as file:
                file.truncate(self._length)
            append_synced(self.path, lines.decode())
            after = self._hash.copy()
            after.update(lines)
            grown = {"bytes": self._length + len(lines), "sha256": after.hexdigest()}
            self._write_head(self.head() | grown)
            self._count_lines(lines)

    def _costs(self, subject: str | None, run: str | None) -> Iterator[tuple[Cost, int]]:
        for runs in self._counts.values() if subject is None else [self._counts.get(subject, {})]:
            for counts in runs.values() if run is None else [runs.get(run, Counter())]:
                yield from counts.items()

    def _write_head(self, head: dict[str, Any]) -> None:
        write_atomic(self._head, json.dumps(head).encode())

    def _refresh(self) -> None:
        """Verify the files, and read the charges that were added since the last call. Raise `LedgerError` on damage."""
        try:
            if not (self._length or self._head.exists() or self.path.exists()):
                return
            head = json.loads(self._head.read_bytes())
            if head["format"] > LEDGER_FORMAT:
                raise LedgerError(
                    f"The privacy ledger {self.path} is from a newer Umbel. Upgrade Umbel to open it.",
                    code="newer-ledger",
                )
            lines = self.path.read_bytes()[: head["bytes"]] if head["bytes"] else b""
            if len(lines) != head["bytes"] or hashlib.sha256(lines).hexdigest() != head["sha256"]:
                raise ValueError("its checksum is wrong")
            if hashlib.sha256(lines[: self._length]).digest() != self._hash.digest():
                raise ValueError("it has lost charges since it was opened")
            self._count_lines(lines[self._length :])
            self.voids |= head.get("void", {})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise LedgerError(
                f"The privacy ledger {self.path} is corrupt ({error}). Nothing is released until it and "
                f"{self._head.name} are restored from a copy: the count never starts again from zero.",
                code="corrupt-ledger",
            ) from None

    def _count_lines(self, lines: bytes) -> None:
        for line in lines.splitlines():
            charge = Charge.parse(line)
            self._seen.setdefault((charge.run, charge.subject), set()).add(charge.release_id)
            counts = self._counts.setdefault(charge.subject, {}).setdefault(charge.run, Counter())
            counts[charge.cost] += 1
        self._length += len(lines)
        self._hash.update(lines)
