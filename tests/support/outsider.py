"""A script that sends requests to a test's coordinator from another network namespace, and prints what comes back.

It reads {"host", "port", "ca", "http": [RAW REQUEST], "methods": [GRPC METHOD]} as JSON, and imports nothing of Umbel.
"""

import json
import socket
import ssl
import sys
from pathlib import Path

import grpc


def http_status(host, port, ca, request):
    """Return the answer's status, "closed port", or "no HTTP" if the other end hangs up or speaks something else."""
    context = ssl.create_default_context(cafile=ca)
    try:
        with context.wrap_socket(socket.create_connection((host, port), 60), server_hostname=host) as connection:
            connection.sendall(request.encode("latin-1"))
            answer = connection.recv(12)
    except ConnectionRefusedError:
        return "closed port"
    except (ConnectionError, ssl.SSLEOFError):
        return "no HTTP"
    return int(answer[9:]) if answer.startswith(b"HTTP/1.") else "no HTTP"


def grpc_status(channel, method):
    try:
        channel.unary_unary(method)(b"", timeout=60)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def main(host, port, ca, http, methods):
    found = {request: http_status(host, port, ca, request) for request in http}
    credentials = grpc.ssl_channel_credentials(Path(ca).read_bytes())
    with grpc.secure_channel(f"{host}:{port}", credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        found |= {method: grpc_status(channel, method) for method in methods}
    print(json.dumps(found))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
