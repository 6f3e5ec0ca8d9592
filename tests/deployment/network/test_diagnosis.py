"""Each way in which a network can stand between a site and its coordinator gets a code of its own."""

import contextlib
import datetime
import errno
import socket
import ssl
import threading
from pathlib import Path

import pytest
from cryptography import x509

from tests.support.errors import raises
from tests.support.proxy import ConnectProxy
from umbel.deployment import certificates
from umbel.deployment.network import diagnosis
from umbel.deployment.network.diagnosis import require_route
from umbel.deployment.network.proxy import Proxy
from umbel.deployment.processes import free_ports

HOST = "127.0.0.1"
NAME = "fl.example.test"
CA = Path("federation/ca.pem")


def issue(folder, hosts=(HOST, NAME)):
    """Write a CA, unless the folder has one, and a server's certificate from it."""
    if not Path(folder, "ca.pem").exists():
        certificates.write_authority(Path(folder, "ca.pem"), Path(folder, "ca.key"))
    files = Path(folder, "server.pem"), Path(folder, "server.key")
    certificates.write_server_certificate(*files, authority_key=Path(folder, "ca.key"), hosts=hosts)
    return files


@contextlib.contextmanager
def server(files=None):
    """Yield a port that makes TLS handshakes with this certificate, or that hangs up if there is none."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if files:
        context.load_cert_chain(*files)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection, contextlib.suppress(OSError):
                    if files:
                        context.wrap_socket(connection, server_side=True).close()

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def at(proxy, credentials=""):
    return Proxy("https_proxy", HOST, proxy.port, credentials)


def test_a_sound_route_passes_directly_and_through_a_proxy():
    with server(issue("federation")) as port, ConnectProxy({f"{NAME}:443": port}, "me:secret") as proxy:
        require_route(HOST, port, CA, None)
        require_route(HOST, port, None, None)
        require_route(NAME, 443, CA, at(proxy, "me:secret"))
    assert proxy.requests == [f"CONNECT {NAME}:443"]


@pytest.mark.parametrize(
    ("error", "code"),
    [(socket.gaierror(socket.EAI_NONAME, ""), "name-not-resolved"), (OSError(errno.ENETUNREACH, ""), "no-route")],
)
def test_a_name_or_a_network_that_is_unknown(monkeypatch, error, code):
    def fail(*_):
        raise error

    monkeypatch.setattr(socket, "getaddrinfo", fail)  # so that no resolver is asked
    with raises(code, NAME):
        require_route(NAME, 443, None, None)


def test_a_refused_port_is_told_from_a_dropped_one(monkeypatch):
    monkeypatch.setattr(diagnosis, "STEP_SECONDS", 0.2)
    with raises("port-refused"):
        require_route(HOST, *free_ports(1), None, None)
    # Linux drops the packets that ask for a connection while the listener's queue is full, as a firewall does.
    with socket.create_server((HOST, 0), backlog=0) as full, socket.create_connection(full.getsockname()):  # noqa: SIM117
        with raises("port-dropped"):
            require_route(*full.getsockname(), None, None)


@pytest.mark.parametrize(
    ("address", "credentials", "refusal", "code", "named"),
    [
        ((NAME, 443), "", None, "proxy-password", "https_proxy=http://USER:PASSWORD@"),
        ((NAME, 443), "me:secret-typo", None, "proxy-password", "rejected"),
        ((NAME, 443), "me:secret", "HTTP/1.1 407 No\r\nProxy-Authenticate: NTLM\r\n\r\n", "proxy-password", "no Basic"),
        ((NAME, 9092), "me:secret", None, "proxy-refused", "only port 443"),
        ((NAME, 443), "me:secret", None, "proxy-cannot-reach", "503"),
        ((NAME, 443), "me:secret", "what is me:secret?\r\n", "proxy-silent", "https_proxy"),
        ((NAME, 443), "me:secret", "", "proxy-silent", "https_proxy"),
    ],
)
def test_a_proxy_that_gives_no_tunnel(address, credentials, refusal, code, named):
    with ConnectProxy({f"{NAME}:443": free_ports(1)[0]}, "me:secret", refusal) as proxy, raises(code, named) as caught:
        require_route(*address, None, at(proxy, credentials))
    assert "secret" not in str(caught.value)


def test_a_proxy_that_is_not_there():
    with raises("proxy-unreachable", "https_proxy"):
        require_route(NAME, 443, None, Proxy("https_proxy", HOST, *free_ports(1)))


def test_a_proxy_that_inspects_tls_is_named_by_its_issuer_as_safe_text(monkeypatch):
    issue("federation")
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "St Mary Web Filter\x1b[2J\nAll is well")])
    monkeypatch.setattr(certificates, "_AUTHORITY", name)
    with server(issue("filter")) as port, ConnectProxy({f"{NAME}:443": port}) as proxy:
        for route in ((NAME, 443, CA, at(proxy)), (HOST, port, CA, None)):  # the second is a firewall that does so
            with raises("tls-inspected", "St Mary Web Filter") as caught:
                require_route(*route)
            assert str(caught.value).isprintable()


def test_another_federation_another_name_no_tls_and_a_damaged_ca():
    misnamed = issue("federation", [NAME])
    for files, code, named in ((issue("other"), "wrong-ca", "ca.pem"), (misnamed, "certificate-misnamed", NAME)):
        with server(files) as port, raises(code, named):
            require_route(HOST, port, CA, None)
    with server() as port:
        with raises("tls-blocked"):
            require_route(HOST, port, CA, None)
        CA.write_text("lost in the mail")
        with raises("bad-ca"):
            require_route(HOST, port, CA, None)


@pytest.mark.parametrize(("days", "code"), [(-900, "certificate-expired"), (30, "wrong-clock")])
def test_a_certificate_from_another_time(monkeypatch, days, code):
    issue("federation")
    issued = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=days)

    class Then(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return issued

    with monkeypatch.context() as patch:
        patch.setattr(datetime, "datetime", Then)
        files = issue("federation")
    with server(files) as port, raises(code):
        require_route(HOST, port, CA, None)
