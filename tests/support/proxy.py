"""A small HTTP proxy on loopback, as a hospital's network has one. It leads only to ports that a test names."""

import base64
import contextlib
import socket
import socketserver
import threading


class ConnectProxy(socketserver.ThreadingTCPServer):
    """Answers CONNECT for each HOST:PORT in `routes`, with a tunnel to that entry's port on loopback.

    `requests` has the first line of every request. With a `refusal`, that text is the answer to each of them.
    """

    daemon_threads = True

    def __init__(self, routes, credentials="", refusal=None):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.routes, self.credentials, self.refusal = routes, credentials, refusal
        self.port, self.requests = self.server_address[1], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        head = [line.decode().strip() for line in iter(lambda: self.rfile.readline().strip(), b"")]
        if not head:
            return
        proxy = self.server
        proxy.requests.append(head[0].rpartition(" ")[0])
        method, address, _ = head[0].split()
        expected = f"Basic {base64.b64encode(proxy.credentials.encode()).decode()}"
        if proxy.refusal is not None:
            self.wfile.write(proxy.refusal.encode())
        elif proxy.credentials and not any(line.endswith(expected) for line in head):
            self.wfile.write(b'HTTP/1.1 407 No\r\nProxy-Authenticate: Basic realm="test"\r\n\r\n')
        elif method != "CONNECT" or address not in proxy.routes:
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        else:
            self._tunnel(proxy.routes[address])

    def _tunnel(self, port):
        try:
            far = socket.create_connection(("127.0.0.1", port))
        except OSError:
            self.wfile.write(b"HTTP/1.1 503 Service Unavailable\r\n\r\n")
            return
        with far:
            self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            threading.Thread(target=_relay, args=[far, self.request], daemon=True).start()
            _relay(self.request, far)


def _relay(source, sink):
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 16):
            sink.sendall(chunk)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
