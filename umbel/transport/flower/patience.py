"""How long Flower's parts wait for a busy SuperLink. These are names outside Flower's public API, tested on 1.39."""

from typing import Any

LOCK_SECONDS = 120  # Flower's own 5 s for its database's lock are too few for a large model
ANSWER_SECONDS = LOCK_SECONDS + 30


def be_patient(client: Any) -> None:
    """Make one of Flower's HTTP clients outwait the database, since a pull that it gives up on loses its replies."""
    client._client.timeout = ANSWER_SECONDS
