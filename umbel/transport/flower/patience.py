"""Timeouts that let Flower's components wait for a busy SuperLink. It uses Flower's internals, tested on 1.39."""

from typing import Any

LOCK_SECONDS = 120  # the wait for the database's lock; Flower's default of 5 s is too short for a large model
ANSWER_SECONDS = LOCK_SECONDS + 30


def be_patient(client: Any) -> None:
    """Raise a Flower HTTP client's timeout above the wait for the SuperLink's database lock.

    A request for replies that timed out first would lose those replies.
    """
    client._client.timeout = ANSWER_SECONDS
