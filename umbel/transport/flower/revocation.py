"""A patch that lets the SuperLink tell a revoked site so. It uses Flower's internals.

Flower gives one answer for a key that is revoked, one that it doesn't know yet, and one whose last SuperNode crashed a
moment ago. Only the first is a reason for a site to stop trying.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from flwr.supercore.constant import NodeStatus
from flwr.supercore.error import ApiErrorCode, FlowerError

from umbel.transport.flower.fleet import KEY_REVOKED, installed_transport
from umbel.transport.flower.patching import target

_HANDLERS = {
    "grpc": "flwr.server.superlink.fleet.message_handler.message_handler",
    "https": "flwr.superlink.servicer.fleet.fleet_handlers",
}


def activate_unless_revoked(activate: Callable[..., Any], request: Any, state: Any) -> Any:
    """Wrap Flower's `activate_node` to refuse with `KEY_REVOKED` if the database records the key's revocation."""
    if any(node.public_key == request.public_key for node in state.get_node_info(statuses=[NodeStatus.UNREGISTERED])):
        code = ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED
        raise FlowerError(code, "A site has tried to sign in with a revoked key.", public_details=KEY_REVOKED)
    return activate(request=request, state=state)


def tell_revoked_sites() -> None:
    """Install the patch in this process, which is the SuperLink's."""
    handlers = import_module(_HANDLERS[installed_transport()])
    activate = target(handlers, "activate_node", "request", "state")
    vars(handlers)["activate_node"] = partial(activate_unless_revoked, activate)
