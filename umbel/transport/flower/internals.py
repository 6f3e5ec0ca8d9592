"""The names outside Flower's public API that a simulation needs. They are tested on flwr 1.39."""

from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["FIRST_NODE_ID", "NODE_UNAVAILABLE", "NodeInfo", "Run", "server_identity", "set_message_id"]

FIRST_NODE_ID = SUPERLINK_NODE_ID + 1
NODE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE


@contextmanager
def server_identity() -> Iterator[None]:
    """Give this process the server's identity for the block. Outside Flower's runtime, making a `Message` needs one."""
    before = TaskIdentity._task_id, TaskIdentity._run_id, TaskIdentity._node_id
    TaskIdentity.task_id = 1
    TaskIdentity.run_id = 1
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    try:
        yield
    finally:
        TaskIdentity._task_id, TaskIdentity._run_id, TaskIdentity._node_id = before


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id
