"""Trying a site's `[connection]`: first the way to the coordinator, and then the site's key."""

from umbel.client.settings import Connection
from umbel.deployment.certificates import read_node_key
from umbel.deployment.network.diagnosis import require_route
from umbel.deployment.network.proxy import Proxy, proxy_for, through
from umbel.deployment.provisioning import split_address
from umbel.transport.flower.node import try_connection


def proxy_of(connection: Connection) -> Proxy | None:
    """Return the proxy that the environment names for a site's coordinator, or None for a direct connection."""
    return proxy_for(*split_address(connection.address, key="connection.address"))


def check_route(connection: Connection) -> str:
    """Test the network and TLS, and say which way the site takes. A failure raises `UsageError` with its remedy."""
    proxy = proxy_of(connection)
    require_route(*split_address(connection.address, key="connection.address"), connection.ca_path, proxy)
    return f"through the proxy {proxy}, which {proxy.variable} names" if proxy else "direct, with no proxy"


def check_key(connection: Connection) -> str:
    """Sign in at the coordinator and out again. A failure raises `UsageError`, or `Revoked` for a revoked key."""
    key = read_node_key(connection.key_path) if connection.key_path else None
    with through(proxy_of(connection)):
        return try_connection(connection.address, connection.ca_path, key)
