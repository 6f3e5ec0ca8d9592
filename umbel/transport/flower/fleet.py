"""What differs between the Flower releases that Umbel runs on: the transport of the Fleet API, which the sites call.

Flower 1.39 serves the Fleet API by gRPC, on a port of its own. Later releases serve it by HTTPS, together with the
Control API. A SuperNode of the one kind can't talk to a SuperLink of the other.
"""

import ssl
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from umbel.common.errors import UsageError

FleetTransport = Literal["grpc", "https"]
RELEASES: dict[str, FleetTransport] = {"1.39": "grpc", "1.40": "https", "1.41": "https", "1.42": "https"}
INSTALL_COMMANDS: dict[FleetTransport, str] = {
    "grpc": "pip install 'flwr[simulation]==1.39.0'",
    "https": "pip install 'flwr[simulation]==1.42.0'",
}
PUBLIC_VARIABLE = "UMBEL_PUBLIC_ADDRESS"  # the HOST:PORT at which a SuperLink that speaks HTTPS serves the sites
WRONG_CLOCK = "Invalid timestamp"  # as Flower words it over gRPC
KEY_REVOKED = "The coordinator has revoked this key."  # what Umbel's SuperLink adds to Flower's refusal
_SECONDS = 10


class SignInError(Exception):
    """A failed attempt to sign in at the SuperLink. Its message is that of the network library, or of Flower."""

    def __init__(self, cause: Literal["unreachable", "clock", "key"], details: str) -> None:
        super().__init__(details)
        self.cause = cause


def installed_transport() -> FleetTransport:
    """Return the transport that the installed Flower speaks, or raise `UsageError` if Umbel doesn't run on it."""
    release = ".".join(version("flwr").split(".")[:2])
    if release not in RELEASES:
        raise UsageError(
            f"Flower {version('flwr')} is installed, and Umbel's federations run on {', '.join(RELEASES)}. Run "
            f"`{INSTALL_COMMANDS['grpc']}` for gRPC, or `{INSTALL_COMMANDS['https']}` for HTTPS.",
            code="flower-unsupported",
        )
    return RELEASES[release]


def require_transport(recorded: FleetTransport, *, key: str) -> None:
    """Raise `UsageError` unless the installed Flower speaks the transport that the setting `key` records."""
    if (installed := installed_transport()) != recorded:
        raise UsageError(
            f'{key} is "{recorded}", but the Flower that is installed here, {version("flwr")}, speaks only '
            f'"{installed}". Run `{INSTALL_COMMANDS[recorded]}`. If the whole federation is moving to the other '
            f'transport, set transport = "{installed}" instead.',
            code="transport-mismatch",
        )


def listening_options(address: str) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and the environment with which Umbel's SuperLink serves the sites at `address`."""
    environment = {"FLWR_INTERNAL_GRPC_CONTROL_API": "0"}  # an inherited "1" would open Control to the network
    if installed_transport() == "grpc":
        return ["--fleet-api-address", address], environment
    return [], environment | {PUBLIC_VARIABLE: address, "FLWR_INTERNAL_GRPC_FLEET_API": "0"}


def sign_in(address: str, ca_path: Path | None, key: EllipticCurvePrivateKey | None) -> None:
    """Sign in at the SuperLink and out again, or raise `SignInError`. Without `ca_path`, connect in plain text."""
    if installed_transport() == "grpc":
        _sign_in_by_grpc(address, ca_path, key)
    else:
        _sign_in_by_https(address, ca_path, key)


def require_same_transport(address: str, ca_path: Path | None) -> None:
    """Raise `UsageError` if the SuperLink at `address` answers by the transport that the installed Flower lacks."""
    other: FleetTransport = "https" if installed_transport() == "grpc" else "grpc"
    answers = _answers_by_https if other == "https" else _answers_by_grpc
    if answers(address, ca_path):
        raise UsageError(
            f'The coordinator at {address} speaks "{other}", and the Flower that is installed here, {version("flwr")}, '
            f'does not. Run `{INSTALL_COMMANDS[other]}`, and set transport = "{other}" under [connection].',
            code="transport-mismatch",
        )


def _answers_by_grpc(address: str, ca_path: Path | None) -> bool:
    try:
        _sign_in_by_grpc(address, ca_path, None)
    except SignInError as error:
        return "Missing authentication" in str(error)
    return True


def _answers_by_https(address: str, ca_path: Path | None) -> bool:
    import httpx

    try:
        answer = httpx.post(
            f"{'https' if ca_path else 'http'}://{address}/v1/fleet/activate-node",
            headers={"content-type": "application/protobuf"},
            verify=ssl.create_default_context(cafile=ca_path),
            timeout=_SECONDS,
        )
    except (httpx.HTTPError, OSError):
        return False
    return "Invalid SuperNode authentication" in answer.text


def _sign_in_by_grpc(address: str, ca_path: Path | None, key: EllipticCurvePrivateKey | None) -> None:
    import grpc
    from flwr.proto.fleet_pb2 import DeactivateNodeRequest
    from flwr.proto.fleet_pb2_grpc import FleetStub
    from flwr.supercore.grpc import create_channel

    signers = []
    if key:
        module = import_module("flwr.client.grpc_rere_client.node_auth_client_interceptor")
        signers.append(module.NodeAuthClientInterceptor(key, key.public_key()))
    authority = ca_path.read_bytes() if ca_path else None
    with create_channel(address, authority is None, authority, interceptors=signers) as channel:
        stub = FleetStub(channel)
        try:
            node = stub.ActivateNode(_activation(key), timeout=_SECONDS).node_id
            stub.DeactivateNode(DeactivateNodeRequest(node_id=node), timeout=_SECONDS)
        except grpc.RpcError as error:
            details = error.details() or ""
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise SignInError("unreachable", details) from error
            raise SignInError("clock" if WRONG_CLOCK in details else "key", details) from error


def _sign_in_by_https(address: str, ca_path: Path | None, key: EllipticCurvePrivateKey | None) -> None:
    import httpx
    from flwr.proto.fleet_pb2 import DeactivateNodeRequest

    signer = import_module("flwr.supernode.node_auth_http_interceptor").NodeAuthHttpInterceptor
    signers = [signer(key, key.public_key())] if key else []
    client_class = import_module("flwr.supernode.fleet_http_client").FleetHttpClient
    authority = ca_path.read_bytes() if ca_path else None
    try:
        with client_class.from_server_address(address, authority is None, authority, signers) as client:
            client._client.timeout = _SECONDS
            client.DeactivateNode(DeactivateNodeRequest(node_id=client.ActivateNode(_activation(key)).node_id))
    except httpx.HTTPStatusError as error:
        details = error.response.text[:300]
        if error.response.status_code == httpx.codes.UNAUTHORIZED:
            # Only the signature and its time have been checked so far, and any key's signature passes.
            raise SignInError("clock" if key else "key", details) from error
        if error.response.status_code == httpx.codes.PRECONDITION_FAILED:
            raise SignInError("key", details) from error
        raise SignInError("unreachable", f"it answers with the HTTP status {error.response.status_code}") from error
    except (httpx.HTTPError, ValueError, OSError) as error:  # the last two: an answer or a CA that can't be read
        raise SignInError("unreachable", str(error)) from error


def _activation(key: EllipticCurvePrivateKey | None) -> object:
    """Return the request with which the SuperNode that holds `key` signs in."""
    from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
    from flwr.proto.fleet_pb2 import ActivateNodeRequest
    from flwr.supercore.primitives.asymmetric import public_key_to_bytes

    public_key = public_key_to_bytes(key.public_key()) if key else b""
    return ActivateNodeRequest(public_key=public_key, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
