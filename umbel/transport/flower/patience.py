"""Timeouts that let Flower's components wait for a busy SuperLink. It uses Flower's internals."""

from importlib import import_module
from typing import Any

from umbel.transport.flower.patching import target

LOCK_SECONDS = 120  # the wait for the database's lock; Flower's default of 5 s is too short for a large model
ANSWER_SECONDS = LOCK_SECONDS + 30


def be_patient(client: Any, seconds: float = ANSWER_SECONDS) -> None:
    """Raise a Flower HTTP client's timeout above the wait for the SuperLink's database lock.

    A request for replies that timed out first would lose those replies.
    """
    target(client, "_client").timeout = seconds


def make_fleet_client_patient() -> None:
    """Patch a SuperNode that speaks HTTPS to wait as long. After Flower's 30 s it would start a slow upload anew."""
    client_class = target(import_module("flwr.supernode.fleet_http_connection"), "FleetHttpClient")
    connect = target(client_class, "from_server_address")

    def connect_patiently(*arguments: Any, **named: Any) -> Any:
        be_patient(client := connect(*arguments, **named))
        return client

    client_class.from_server_address = connect_patiently
