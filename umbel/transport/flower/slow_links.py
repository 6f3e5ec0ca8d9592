"""Patches that let a large message cross a link of 128 kbit/s. They use Flower's internals.

Flower moves an array in chunks, two at a time, and its time limits count only whole chunks as progress. It ends an
upload when no chunk has arrived for 180 s. The bytes of a chunk also hold up all that follows them on the connection,
such as the site's heartbeats and gRPC's pings.
"""

from functools import partial
from importlib import import_module
from typing import Any

from umbel.transport.flower.patching import require_use, target

UPLOAD_CHUNK_BYTES = 1 << 20  # two of these take 131 s at 128 kbit/s. Smaller ones would slow a fast link down.
DOWNLOAD_SECONDS = 900  # the time allowed for two of the coordinator's chunks of 5 MiB, which take 655 s at that rate


def upload_in_small_chunks() -> None:
    """Patch Flower in a site's process to cut its replies into chunks of `UPLOAD_CHUNK_BYTES` at most."""
    arrays = import_module("flwr.app.message.array")
    name = "FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE"  # Flower reads it from the environment, where it may be smaller still
    require_use(arrays.Array, "slice_array", name)
    setattr(arrays, name, min(target(arrays, name), UPLOAD_CHUNK_BYTES))


def await_slow_pings() -> None:
    """Patch the SuperLink's gRPC server to wait for the answer to a ping for as long as chunks may hold it up."""
    servers = import_module("flwr.supercore.grpc")
    require_use(servers, "generic_create_grpc_server", "grpc", "server")
    servers.grpc.server = partial(_patient_server, servers.grpc.server)


def _patient_server(create: Any, *arguments: Any, options: Any = (), **named: Any) -> Any:
    limits = [(f"grpc.{name}_timeout_ms", 1000 * DOWNLOAD_SECONDS) for name in ("keepalive", "http2.ping")]
    return create(*arguments, options=[*options, *limits], **named)
