"""Connections between processes of this machine: keeping them off proxies, and finding which account made one."""

import os
import socket
import sys
from pathlib import Path

LOOPBACK = "127.0.0.1"
USERS_VARIABLE = "UMBEL_CONTROL_USERS"  # the user ids that may connect to the SuperLink's loopback port
_TABLE = Path("/proc/net/tcp")
_ESTABLISHED = "01"  # a socket that has been closed shows as root's

Address = tuple[str, int]


def bypass_proxies_for_loopback() -> None:
    """Add the loopback address to the environment's `NO_PROXY` and `no_proxy`.

    Otherwise a proxy named in the environment would be handed Flower's calls between processes of this machine.
    """
    for name in ("NO_PROXY", "no_proxy"):
        hosts = [host for host in os.environ.get(name, os.environ.get(name.swapcase(), "")).split(",") if host]
        os.environ[name] = ",".join(dict.fromkeys([*hosts, LOOPBACK]))


def owner_of(peer: Address, own: Address) -> int | None:
    """Return the user id that owns the IPv4 connection from `peer` to `own`, or None if Linux doesn't list one."""
    wanted = [_as_listed(peer), _as_listed(own), _ESTABLISHED]
    rows = (line.split() for line in _TABLE.read_text(encoding="ascii").splitlines())
    return next((int(row[7]) for row in rows if row[1:4] == wanted), None)


def owners_are_known() -> bool:
    """Return whether `owner_of` works on this system, by making a loopback connection and looking it up."""
    with socket.create_server((LOOPBACK, 0)) as server, socket.create_connection(server.getsockname()) as client:
        return _TABLE.exists() and owner_of(client.getsockname(), server.getsockname()) == os.geteuid()


def _as_listed(address: Address) -> str:
    return f"{int.from_bytes(socket.inet_aton(address[0]), sys.byteorder):08X}:{address[1]:04X}"
