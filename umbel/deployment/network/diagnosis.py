"""Finding the step at which a site's connection to its coordinator fails: the name, the port, the proxy or TLS.

The steps use plain sockets, because gRPC and httpx report most of these failures in the same words. Nothing is sent
but a request for a tunnel and a TLS handshake, so the diagnosis holds for either of Flower's transports.
"""

import datetime
import http.client
import socket
import ssl
from http import HTTPStatus
from pathlib import Path

from cryptography import x509

from umbel.common.errors import UsageError
from umbel.common.wire.frames import printable
from umbel.deployment.network.proxy import Proxy

STEP_SECONDS = 10.0
_NOT_YET_VALID = 9  # OpenSSL's numbers for the reasons why a certificate fails
_EXPIRED = 10
_MISNAMED = (62, 64)
_SHOWN = 200  # characters of a name in a certificate
_RENEW = "`umbel provision FEDERATION --address HOST:PORT`, copy the new server.pem and server.key, and restart"


def require_route(host: str, port: int, ca_path: Path | None, proxy: Proxy | None) -> None:
    """Raise `UsageError`, with the cause and its remedy, unless a TLS connection to the coordinator can be verified.

    Without `ca_path` the connection is in plain text, and only has to open.
    """
    route = _Route(host, port, proxy)
    if ca_path is None:
        route.open().close()
        return
    context = _client_context()
    try:
        context.load_verify_locations(ca_path)
    except OSError as error:
        raise UsageError(
            f"connection.ca_path: {ca_path} holds no certificate ({error}). Copy the federation's ca.pem there again.",
            code="bad-ca",
        ) from None
    try:
        route.certificate(context)
    except ssl.SSLCertVerificationError as error:
        raise _why_untrusted(route, ca_path, error) from None


class _Route:
    """The coordinator's address, and the proxy that leads there. Each method opens a new connection."""

    def __init__(self, host: str, port: int, proxy: Proxy | None) -> None:
        self.host = host.strip("[]")
        self.address = f"{host}:{port}"
        self._port = port
        self._proxy = proxy

    def open(self) -> socket.socket:
        """Return a TCP connection to the coordinator, or a tunnel to it through the proxy."""
        if self._proxy is None:
            return self._connect_directly()
        try:
            connection = socket.create_connection((self._proxy.host, self._proxy.port), STEP_SECONDS)
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"The proxy that {self._proxy.variable} names can't be reached ({error}). Correct that variable, or "
                f"add {self.host} to no_proxy if this machine needs no proxy to reach the coordinator.",
                code="proxy-unreachable",
            ) from None
        try:
            self._ask_for_tunnel(connection, self._proxy)
        except BaseException:
            connection.close()
            raise
        return connection

    def certificate(self, context: ssl.SSLContext) -> bytes:
        """Make a TLS handshake and return the peer's certificate. Raise `SSLCertVerificationError` if it's refused."""
        with self.open() as connection:
            try:
                with context.wrap_socket(connection, server_hostname=self.host) as secured:
                    return secured.getpeercert(binary_form=True) or b""
            except ssl.SSLCertVerificationError:
                raise
            except OSError as error:
                raise UsageError(
                    f"{self.address} accepts a connection, but the TLS handshake fails ({error}). A firewall that "
                    f"filters TLS does that: ask your network's administrator to let TLS to {self.address} pass. "
                    "Otherwise the port is forwarded to a coordinator that is not running, another program listens "
                    "there, or the coordinator runs with --insecure.",
                    code="tls-blocked",
                ) from None

    def _connect_directly(self) -> socket.socket:
        proxy_advice = "If this network reaches the outside only through a proxy, set https_proxy."
        try:
            return socket.create_connection((self.host, self._port), STEP_SECONDS)
        except (socket.gaierror, UnicodeError):
            raise UsageError(
                f"connection.address: the name {self.host} doesn't resolve on this machine. Check its spelling, and "
                f"this machine's DNS. {proxy_advice}",
                code="name-not-resolved",
            ) from None
        except ConnectionRefusedError:
            raise UsageError(
                f"{self.address} refuses the connection. Ask the coordinator's operator whether `umbel serve` is "
                "running on that port. If it is, a firewall rejects the port, and has to let it pass.",
                code="port-refused",
            ) from None
        except TimeoutError:
            raise UsageError(
                f"{self.address} gives no answer within {STEP_SECONDS:g} s. A firewall drops the connection, or that "
                f"machine is down. Ask your network's administrator to allow outgoing TCP to {self.address}. "
                f"{proxy_advice}",
                code="port-dropped",
            ) from None
        except OSError as error:
            raise UsageError(
                f"This machine has no way to {self.address} ({error}). Ask your network's administrator for a route, "
                f"and to allow outgoing TCP there. {proxy_advice}",
                code="no-route",
            ) from None

    def _ask_for_tunnel(self, connection: socket.socket, proxy: Proxy) -> None:
        try:
            connection.sendall(proxy.connect_request(self.address))
            with http.client.HTTPResponse(connection, method="CONNECT") as answer:
                answer.begin()
        except (OSError, http.client.HTTPException):  # the text of such an error could repeat the credentials
            raise UsageError(
                f"The proxy {proxy} gives no HTTP answer within {STEP_SECONDS:g} s when it is asked for a tunnel to "
                f"{self.address}. Either its own connection there is dropped, or {proxy.variable} names no HTTP proxy.",
                code="proxy-silent",
            ) from None
        if answer.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            raise _needs_password(proxy, answer.getheader("Proxy-Authenticate", "Basic"))
        if answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise UsageError(
                f"The proxy {proxy} can't reach {self.address} (HTTP status {answer.status}). Check the spelling of "
                "connection.address, and ask the coordinator's operator whether `umbel serve` is running.",
                code="proxy-cannot-reach",
            )
        if answer.status >= HTTPStatus.MULTIPLE_CHOICES:
            port_advice = "" if self._port == http.client.HTTPS_PORT else " Many proxies allow only port 443."
            raise UsageError(
                f"The proxy {proxy} refuses a tunnel to {self.address} (HTTP status {answer.status}). Ask its "
                f"administrator to allow CONNECT to that host and port.{port_advice}",
                code="proxy-refused",
            )


def _needs_password(proxy: Proxy, challenges: str) -> UsageError:
    if "basic" not in challenges.lower():
        remedy = (
            "It offers no Basic authentication, the only kind that Flower can use. Ask its administrator to let this "
            "machine pass without a password."
        )
    elif proxy.credentials:
        remedy = f"It has rejected the ones in {proxy.variable}. Correct them."
    else:
        remedy = f"Set {proxy.variable}=http://USER:PASSWORD@{proxy}."
    return UsageError(f"The proxy {proxy} wants a user name and a password. {remedy}", code="proxy-password")


def _why_untrusted(route: _Route, ca_path: Path, error: ssl.SSLCertVerificationError) -> UsageError:
    """Return the error for a certificate that has failed. A second handshake, which trusts anyone, fetches it."""
    context = _client_context()
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    try:
        seen = x509.load_der_x509_certificate(route.certificate(context))
        issuer = printable(seen.issuer.rfc4514_string())[:_SHOWN]
        authorities = [each.subject for each in x509.load_pem_x509_certificates(ca_path.read_bytes())]
    except ValueError:
        problem = f"The certificate of {route.address} fails ({error.verify_message}), and can't be read."
        return UsageError(f"{problem} Ask your network's administrator what answers there.", code="bad-certificate")
    if seen.issuer not in authorities:
        return UsageError(
            f"The certificate of {route.address} was issued by {issuer!r}, and not by the federation's CA. A proxy or "
            f"a firewall inspects TLS: ask your network's administrator to exempt {route.address}. Don't add that "
            "issuer to ca.pem, since it could then read and change all that the site sends. If you don't know the "
            "issuer, check that connection.address is the coordinator's.",
            code="tls-inspected",
        )
    now = f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC"
    if error.verify_code == _NOT_YET_VALID:
        return UsageError(
            f"This machine's clock says {now}, and the coordinator's certificate begins only on "
            f"{seen.not_valid_before_utc:%Y-%m-%d}. Keep the clock in time with NTP.",
            code="wrong-clock",
        )
    if error.verify_code == _EXPIRED:
        return UsageError(
            f"The coordinator's certificate, which lasts until {seen.not_valid_after_utc:%Y-%m-%d}, or its CA has "
            f"expired. This machine's clock says {now}. If that is right, have the coordinator's operator run {_RENEW} "
            "`umbel serve`.",
            code="certificate-expired",
        )
    if error.verify_code in _MISNAMED:
        return UsageError(
            f"The coordinator's certificate is for {_hosts_of(seen)}, and not for {route.host}. Use the name in it as "
            f"connection.address, or have the coordinator's operator run {_RENEW} `umbel serve`.",
            code="certificate-misnamed",
        )
    return UsageError(
        f"The certificate of {route.address} is not signed by the CA in {ca_path} ({error.verify_message}). That file "
        "belongs to another federation, or to an earlier one. Ask the coordinator's operator for the site's folder.",
        code="wrong-ca",
    )


def _hosts_of(certificate: x509.Certificate) -> str:
    lists = [each.value for each in certificate.extensions if isinstance(each.value, x509.SubjectAlternativeName)]
    return printable(", ".join(str(name.value) for names in lists for name in names))[:_SHOWN] or "no host"


def _client_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2", "http/1.1"])  # a gRPC server hangs up on a client that offers no "h2"
    return context
