"""A site's saved state in the secure sum. Each decision is on disk before the reply that depends on it is sent."""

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
    """A site's private channel key for a run, and its secrets and replies in its latest attempt at a secure sum.

    The fields' names are the keys of the stored file, and so can't change.
    """

    channel: bytes
    # Set when the site sends its round keys:
    attempt: int = 0
    round: int = 0
    request: bytes = b""  # the attempt as the server sent it
    digest: bytes = b""  # of the attempt
    kit: bytes = b""  # the reply: the site's round keys and encrypted shares
    mask_key: bytes = b""
    seed: bytes = b""
    own_share: bytes = b""  # of the seed
    # Set when the site sends its masked input:
    token: bytes = b""  # of the instruction that asked for the input
    view: bytes = b""
    kits: bytes = b""  # the round keys of all the sites
    sent: bytes = b""  # digest of the masked input
    # Set when the site first accepts a list of survivors:
    survivors: list[int] | None = None
    shares: bytes = b""  # the reply to the instruction to unmask

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read a site's secure-aggregation state from `path`, or create it there with a new private key."""
        if path.exists():
            return cls(**load_state(path, version=RECORD_FORMAT))
        record = cls(channel=secrets.token_bytes(KEY_BYTES))
        record.save(path)
        return record

    def save(self, path: Path) -> None:
        fields = {name: value for name, value in asdict(self).items() if value}
        save_state(path, fields, version=RECORD_FORMAT, mode=PRIVATE)

    def finished(self, shares: bytes) -> Self:
        """Return this state with the secure sum's secrets erased, and the final reply, `shares`, kept to resend."""
        return replace(self, shares=shares, mask_key=b"", seed=b"", own_share=b"")


def erase_unfinished_attempts(folder: Path) -> None:
    """Erase the masking secrets that unfinished secure sums have left in a run's folder. Call this as a run ends.

    A site that drops out of the last round gets no further attempt to overwrite its secrets. The record keeps the
    attempt's number, so the site still refuses to begin that attempt or an earlier one again.
    """
    for path in folder.glob("*.secure"):
        with FileLock(path.with_suffix(".lock")):
            record = Record.open(path)
            if record.seed:
                erased = Record(
                    channel=record.channel, attempt=record.attempt, round=record.round, request=record.request
                )
                erased.save(path)
