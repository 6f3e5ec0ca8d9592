"""The port that sites reach on a SuperLink that speaks HTTPS. It serves the Fleet API, and nothing else.

From 1.40 on, Flower serves all its APIs on one port, although the Control API runs code and has no authentication.
Umbel keeps that port on loopback, and opens this second one with a list of the requests that it lets through.
"""

import os
import signal
import socket
import threading
from importlib import import_module
from typing import Any

import uvicorn

from umbel.transport.flower.patching import changed_flower, target
from umbel.transport.flower.slow_links import DOWNLOAD_SECONDS

FLEET_PATHS = frozenset(
    f"/v1/fleet/{name}"
    for name in (
        "activate-node",
        "confirm-message-received",
        "deactivate-node",
        "get-fab",
        "get-run",
        "pull-messages",
        "pull-object",
        "push-messages",
        "push-object",
        "register-node",  # Flower refuses this and unregister-node, unless it runs with --insecure
        "send-node-heartbeat",
        "unregister-node",
    )
)
# Flower reads a whole request into memory before it checks who sent it. Sites send arrays in chunks of 5 MiB at most.
MAX_REQUEST_BYTES = 32 << 20


class FleetOnly:
    """An ASGI app that passes the Fleet API's requests on to Flower's app, and refuses all others."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return
        if status := _refusal(scope):
            headers = [(b"content-length", b"0"), (b"connection", b"close")]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body"})
            return
        # Flower decides by the request's URL whether to authenticate it, and the Host header is a part of that URL.
        headers = [(name, value) for name, value in scope["headers"] if name != b"host"]
        await self._app(scope | {"headers": headers}, receive, send)


def _refusal(scope: dict[str, Any]) -> int | None:
    """Return the HTTP status with which to refuse a request, or None if the request may pass.

    The path is compared as it was sent. Nothing is decoded or normalised, so there is no second way to read it.
    """
    if scope["method"] != "POST" or scope["raw_path"].decode("latin-1") not in FLEET_PATHS or scope["query_string"]:
        return 404
    headers = dict(scope["headers"])
    if b"transfer-encoding" in headers:
        return 411  # a body of unknown length
    if int(headers.get(b"content-length", 0)) > MAX_REQUEST_BYTES:
        return 413
    return None


def open_public_port(address: str, *, app: Any, ssl_keyfile: str | None, ssl_certfile: str | None, **_: Any) -> None:
    """Serve the Fleet API of Flower's `app` at `address` from a thread. The keywords are those of `uvicorn.run`."""
    router = target(import_module("flwr.superlink.routers.fleet.router"), "router")
    if differing := FLEET_PATHS ^ {route.path for route in router.routes}:
        raise changed_flower(f"its Fleet API differs in {', '.join(sorted(differing))}")
    config = uvicorn.Config(
        FleetOnly(app),
        ssl_keyfile=ssl_keyfile,
        ssl_certfile=ssl_certfile,
        lifespan="off",  # Flower's own listener starts and stops the app
        ws="none",
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        # This time starts when an answer is handed to the socket, so it must cover a slow download. It is also longer
        # than a SuperNode keeps an idle connection, so that none closes under a request.
        timeout_keep_alive=DOWNLOAD_SECONDS,
    )
    config.load()  # here and not in the thread, so that a bad certificate stops the SuperLink with its reason
    listener = _listen(address)

    def serve() -> None:
        try:
            uvicorn.Server(config).run([listener])
        finally:
            os.kill(os.getpid(), signal.SIGTERM)  # `umbel serve` then starts a SuperLink that the sites can reach

    threading.Thread(target=serve, name="public port", daemon=True).start()


def _listen(address: str) -> socket.socket:
    """Open HOST:PORT. As with gRPC, the hosts 0.0.0.0 and [::] each stand for all IPv4 and IPv6 addresses."""
    host, _, port = address.rpartition(":")
    if host in ("0.0.0.0", "[::]") and socket.has_dualstack_ipv6():
        return socket.create_server(("::", int(port)), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(
        (host.strip("[]"), int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )
