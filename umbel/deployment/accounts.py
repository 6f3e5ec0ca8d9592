"""Which account of this machine is at the other end of a loopback connection, as Linux's socket table tells."""

import os
import socket
import sys
from pathlib import Path

USERS_VARIABLE = "UMBEL_CONTROL_USERS"  # the user ids that may connect to the SuperLink's loopback port
_TABLE = Path("/proc/net/tcp")
_ESTABLISHED = "01"  # a socket that has been closed shows as root's

Address = tuple[str, int]


def owner_of(peer: Address, own: Address) -> int | None:
    """Return the user id of the IPv4 socket at `peer` that is connected to `own`, if there is one."""
    wanted = [_as_listed(peer), _as_listed(own), _ESTABLISHED]
    rows = (line.split() for line in _TABLE.read_text(encoding="ascii").splitlines())
    return next((int(row[7]) for row in rows if row[1:4] == wanted), None)


def owners_are_known() -> bool:
    """Return whether this system tells who owns a connection, by trying one."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        return _TABLE.exists() and owner_of(client.getsockname(), server.getsockname()) == os.geteuid()


def _as_listed(address: Address) -> str:
    return f"{int.from_bytes(socket.inet_aton(address[0]), sys.byteorder):08X}:{address[1]:04X}"
