"""Choosing the HTTP proxy through which a site reaches its coordinator.

gRPC and httpx each read the proxy variables by rules of their own. Umbel therefore reads them once, and hands Flower
variables that both libraries understand alike.
"""

import base64
import contextlib
import ipaddress
import os
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from umbel.common.errors import UsageError
from umbel.transport.flower.loopback import LOOPBACK

_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # the first one that is set counts, as in gRPC


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy that opens tunnels with CONNECT. Its `str` and `repr` never show the credentials.

    Attributes:
        variable: The environment variable that names the proxy.
        credentials: USER:PASSWORD for Basic authentication, or "".
    """

    variable: str
    host: str
    port: int
    credentials: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def url(self) -> str:
        """Return the proxy's URL with its credentials, for the environment of a process and never for a log."""
        return f"http://{quote(self.credentials, safe=':')}@{self}" if self.credentials else f"http://{self}"

    def connect_request(self, address: str) -> bytes:
        """Return the request that asks this proxy for a tunnel to HOST:PORT."""
        lines = [f"CONNECT {address} HTTP/1.1", f"Host: {address}"]
        if self.credentials:
            lines.append(f"Proxy-Authorization: Basic {base64.b64encode(self.credentials.encode()).decode()}")
        return "\r\n".join([*lines, "", ""]).encode()


def proxy_for(host: str, port: int) -> Proxy | None:
    """Return the proxy that the environment names for a coordinator's host and port, or None for a direct connection.

    A variable in lower case wins over the same in upper case. A coordinator on loopback never has a proxy.
    """
    named = {f"{kind}_proxy": value for kind, value in urllib.request.getproxies_environment().items()}
    variable = next((name for name in _VARIABLES if name in named), None)
    exempt = ["localhost", "127.0.0.0/8", "::1", *named.get("no_proxy", "").split(",")]
    if variable is None or any(_covers(entry.strip().lower(), host.strip("[]").lower(), port) for entry in exempt):
        return None
    return _parsed(variable, named[variable])


def proxy_environment(proxy: Proxy | None) -> dict[str, str]:
    """Return the variables that send Flower's calls to the coordinator through `proxy`, and its local calls past it."""
    variables = dict.fromkeys(_VARIABLES, proxy.url() if proxy else "")
    variables |= {"all_proxy": "", "no_proxy": LOOPBACK, "no_grpc_proxy": LOOPBACK}
    return variables | {name.upper(): value for name, value in variables.items()}


@contextlib.contextmanager
def through(proxy: Proxy | None) -> Iterator[None]:
    """Put `proxy_environment` into this process's environment for the duration of the block."""
    variables = proxy_environment(proxy)
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _covers(entry: str, host: str, port: int) -> bool:
    """Return whether an entry of `no_proxy` covers a host. The entry is `*`, a domain, an address or a network."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    domain = entry.removesuffix(f":{port}").lstrip("*.")
    return entry == "*" or (bool(domain) and f".{host}".endswith(f".{domain}"))


def _parsed(variable: str, value: str) -> Proxy:
    with contextlib.suppress(ValueError):  # its message could quote the password
        parts = urlsplit(value if "://" in value else f"http://{value}")
        if parts.scheme == "http" and parts.hostname and parts.path in ("", "/") and not parts.query + parts.fragment:
            credentials = f"{parts.username}:{parts.password or ''}" if parts.username else ""
            return Proxy(variable, parts.hostname, parts.port or 80, unquote(credentials))
    raise UsageError(
        f"{variable} must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT. Flower can't use a proxy that speaks "
        "HTTPS or SOCKS. In a password, write / as %2F, # as %23, ? as %3F and % as %25.",
        code="bad-proxy",
    )
