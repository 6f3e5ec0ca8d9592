"""What a site keeps of the protocol. Each decision is on its disk before the reply that rests on it leaves."""

import secrets
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from filelock import FileLock

from umbel.common.storage.files import PRIVATE
from umbel.common.storage.state import load_state, save_state
from umbel.privacy.secure_sum.keys import KEY_BYTES

RECORD_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Record:
    """A site's channel key for a run, and how far its latest attempt has come."""

    channel: bytes
    # From the kit on:
    attempt: int = 0
    round: int = 0
    request: bytes = b""  # the attempt as the server sent it
    digest: bytes = b""  # of the attempt
    kit: bytes = b""  # the reply
    mask_key: bytes = b""
    seed: bytes = b""
    own_share: bytes = b""  # of the seed
    # From the input on:
    token: bytes = b""  # of the instruction to train
    view: bytes = b""
    kits: bytes = b""
    sent: bytes = b""  # digest of the masked input
    # From the first list of survivors on:
    survivors: list[int] | None = None
    shares: bytes = b""  # the reply to the instruction to unmask

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the record, or make one with a new channel key. Kits from before that key are then void."""
        if path.exists():
            return cls(**load_state(path, version=RECORD_FORMAT))
        record = cls(channel=secrets.token_bytes(KEY_BYTES))
        record.save(path)
        return record

    def save(self, path: Path) -> None:
        fields = {name: value for name, value in asdict(self).items() if value}
        save_state(path, fields, version=RECORD_FORMAT, mode=PRIVATE)

    def finished(self, shares: bytes) -> Self:
        """Return the record after the last step, without the attempt's secrets."""
        return replace(self, shares=shares, mask_key=b"", seed=b"", own_share=b"")


def erase_unfinished_attempts(folder: Path) -> None:
    """Erase the secrets of each attempt in a run's folder that never reached its last step. Call it when the run ends.

    A site that drops out of the last round gets no further attempt whose secrets would replace those. The record keeps
    the attempt's number, so the site still refuses to begin that attempt or an earlier one again.
    """
    for path in folder.glob("*.secure"):
        with FileLock(path.with_suffix(".lock")):
            record = Record.open(path)
            if record.seed:
                erased = Record(
                    channel=record.channel, attempt=record.attempt, round=record.round, request=record.request
                )
                erased.save(path)
