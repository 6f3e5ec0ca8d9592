"""A site's calls to its SuperNode and to the SuperLink. They use Flower's internals."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Error, Message
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import (
    RuntimeTokenHttpInterceptor,
    RuntimeVersionHttpInterceptor,
    SuperExecAuthHttpInterceptor,
)
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from umbel.common.errors import Revoked, UsageError
from umbel.transport.flower.fleet import KEY_REVOKED, SignInError, require_same_transport, sign_in
from umbel.transport.flower.loopback import LOOPBACK, bypass_proxies_for_loopback

logger = logging.getLogger(__name__)

CLOCK_ADVICE = (
    "This machine's clock is over 5 s ahead of the coordinator's, or over 5 minutes behind it. Keep both in time "
    "with NTP."
)
_ACQUIRE = "/flwr.proto.Runtime/AcquireTask"


class Executor:
    """Fetches messages from the local SuperNode and answers them in this process.

    Flower would start a new process for each message. The SuperNode must be run with `--isolation process`.
    """

    def __init__(self, port: int, secret: bytes) -> None:
        bypass_proxies_for_loopback()
        self._port = port
        self.reached = False  # whether the SuperNode answered the last time that it was asked
        self._client = self._connect(SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods={_ACQUIRE}))

    def close(self) -> None:
        self._client.close()

    def work(self, app: Callable[[Message, Context], Message]) -> bool:
        """Answer one message with `app`. Return False if there was none, or if the SuperNode isn't up."""
        try:
            offer = self._client.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
        except httpx.HTTPError:
            self.reached = False
            return False
        self.reached = True
        if not offer.token:
            return False
        with contextlib.closing(self._connect(RuntimeTokenHttpInterceptor(offer.token))) as client:
            heartbeat = HeartbeatSender(lambda: _beat(client))
            heartbeat.start()
            try:
                _answer(client, app)
            except Exception as error:  # the task then expires, and the SuperNode tells the server
                logger.warning("A message was lost between the SuperNode and the site: %r", error)
            finally:
                heartbeat.stop()
        return True

    def _connect(self, interceptor: ProtobufClientInterceptor) -> RuntimeHttpClient:
        interceptors = [RuntimeVersionHttpInterceptor(component_name="flwr-clientapp"), interceptor]
        return RuntimeHttpClient.from_server_address(f"{LOOPBACK}:{self._port}", True, None, interceptors)


def try_connection(address: str, ca_path: Path | None, key: ec.EllipticCurvePrivateKey | None) -> str:
    """Test a site's connection by signing in at the SuperLink and out again, and return a line for the operator.

    Raise `UsageError` with the likely cause if that fails. Without a `key`, only check that the SuperLink answers.
    """
    try:
        sign_in(address, ca_path, key)
    except SignInError as error:
        if error.cause == "unreachable":
            require_same_transport(address, ca_path)
            raise UsageError(
                f"connection.address: {address} is out of reach, or its certificate isn't this CA's ({error}).",
                code="coordinator-unreachable",
            ) from None
        if error.cause == "clock":
            raise UsageError(CLOCK_ADVICE, code="wrong-clock") from None
        if KEY_REVOKED in str(error):
            raise Revoked(
                "The coordinator has revoked this site's key, so the site can't take part. To take part again, it "
                "needs a new site.key from the coordinator's operator.",
                code="site-revoked",
            ) from None
        if key is None:
            return f"{address} answers, in plain text"
        raise UsageError(  # Flower gives the same error for each of these causes
            "connection.key_path: the coordinator doesn't admit this key. Either the key is not in the "
            "coordinator's sites/ folder, or a site that used it is running elsewhere or has just crashed.",
            code="key-not-admitted",
        ) from None
    return f"{address} is verified and admits this key"


def _answer(client: RuntimeHttpClient, app: Callable[[Message, Context], Message]) -> None:
    message, context, _, _ = pull_task_input(client)  # the last value is the server's app bundle, which never runs
    try:
        reply = app(message, context)
    except Exception:
        logger.exception("A message could not be answered.")
        reason = "it is no message that an Umbel site answers, or the site failed; its own log says which"
        reply = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
    push_message(client, reply, context)
    push_task_output(client, None, SubStatus.COMPLETED, "")


def _beat(client: RuntimeHttpClient) -> bool:
    """Send the SuperNode one heartbeat for the message being answered, and return whether that worked.

    Flower's own heartbeat interrupts the process when its task is over, but this process must go on to the next one.
    """
    try:
        client.SendTaskHeartbeat(SendTaskHeartbeatRequest())
    except httpx.HTTPError:
        return False
    return True
