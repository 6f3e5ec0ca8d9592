"""Umbel's patches to Flower's SuperLink. They use Flower's internals."""

import os
import time
from collections.abc import Callable
from functools import partial, partialmethod
from importlib import import_module
from typing import Any

import uvicorn
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, SUPERLINK_NODE_ID
from flwr.server.superlink.linkstate.sql_linkstate import SqlLinkState
from flwr.supercore import sql_mixin
from flwr.supercore.constant import NodeStatus
from flwr.supercore.date import now
from flwr.supercore.object_store import object_store_factory
from flwr.supercore.state.schema.corestate_models import ObjectPushSession, ObjectPushSessionRoot
from flwr.supercore.state.schema.linkstate_models import MessageIns, MessageRes, Node
from flwr.supercore.utils import uint64_to_int64
from sqlalchemy import false, select, update
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from umbel.transport.flower.fleet import PUBLIC_VARIABLE
from umbel.transport.flower.loopback import USERS_VARIABLE, owner_of
from umbel.transport.flower.objects import FileObjectStore
from umbel.transport.flower.patching import require_use, target
from umbel.transport.flower.patience import LOCK_SECONDS
from umbel.transport.flower.public_port import open_public_port
from umbel.transport.flower.revocation import tell_revoked_sites
from umbel.transport.flower.slow_links import await_slow_pings

_REPLY_SECONDS = 7 * 86_400  # how long a reply is kept for the ServerApp to pull
# A write that changes nothing. It takes the database's lock, so that no reply comes in between two reads.
_LOCK = update(MessageRes).where(false()).values(ttl=0)
_UPLOADS = (
    select(MessageRes.reply_to_message_id, ObjectPushSession.session_id)
    .join(ObjectPushSessionRoot, ObjectPushSessionRoot.root_object_id == MessageRes.message_id)
    .join(ObjectPushSession, ObjectPushSession.session_id == ObjectPushSessionRoot.session_id)
    .where(ObjectPushSession.pending_count > 0)
)


def whole_replies(state: Any, original: Callable[..., Any], message_ids: set[str], run_id: int) -> Any:
    """Patch `get_message_res` to give the ServerApp only the replies that have been uploaded in full.

    Flower returns a reply as soon as it is announced. The ServerApp would then wait for its bytes, past any deadline.
    """
    with state.session() as session:
        session.execute(_LOCK)
        _drop_uploads(state, ObjectPushSession.expires_at <= now())
        expired = select(MessageIns.message_id).where(MessageIns.created_at + MessageIns.ttl < time.time())
        state.delete_messages(set(session.scalars(expired)))
        return original(state, message_ids - set(session.scalars(_UPLOADS)), run_id)


def keep_reply(state: Any, original: Callable[..., str | None], message: Any) -> str | None:
    """Patch `store_message_res` to keep a reply for a week, since a busy ServerApp may not pull it in time."""
    with state.session() as session:
        if (stored := original(state, message)) is not None:
            for table, key in ((MessageIns, message.metadata.reply_to_message_id), (MessageRes, stored)):
                lifetime = time.time() + _REPLY_SECONDS - table.created_at
                session.execute(update(table).where(table.message_id == key).values(ttl=lifetime))
        return stored


def forget_lost_instructions(state: Any, original: Callable[..., Any], node_id: int, *more: Any, **named: Any) -> Any:
    """Patch `get_message_ins` to delete the instructions that a polling node fetched earlier and never answered.

    A SuperNode polls only once it is done with its last message, so those replies are lost. Flower would wait for them
    forever. Once the instruction is deleted, the ServerApp sends it again.
    """
    if node_id != SUPERLINK_NODE_ID:
        node = uint64_to_int64(node_id)
        with state.session() as session:
            session.execute(_LOCK)
            _drop_uploads(state, MessageRes.src_node_id == node)
            fetched = select(MessageIns.message_id).where(MessageIns.dst_node_id == node, MessageIns.delivered_at != "")
            lost = fetched.where(MessageIns.message_id.not_in(select(MessageRes.reply_to_message_id)))
            state.delete_messages(set(session.scalars(lost)))
    return original(state, node_id, *more, **named)


def delete_with_objects(state: Any, original: Callable[..., None], message_ins_ids: set[str]) -> None:
    """Patch `delete_messages` to also free the stored contents of the instructions and of their unread replies.

    Flower keeps those contents until the run ends.
    """
    if not message_ins_ids:
        return
    with state.session() as session:
        unread = select(MessageRes.message_id).where(
            MessageRes.reply_to_message_id.in_(message_ins_ids), MessageRes.delivered_at == ""
        )
        arriving = set(session.scalars(select(ObjectPushSessionRoot.root_object_id)))  # uploads in progress must stay
        for key in {*message_ins_ids, *session.scalars(unread)} - arriving:
            state.object_store.delete(key)
        original(state, message_ins_ids)


def keep_uploaders_online(state: Any, original: Callable[..., None], *more: Any, **named: Any) -> None:
    """Patch `_check_and_tag_offline_nodes` to take an upload that is making progress for the node's heartbeat.

    On a slow link the heartbeats wait behind the upload. A node that went offline and came back would count as
    restarted, and be asked for the same reply again and again.
    """
    uploading = _UPLOADS.with_only_columns(MessageRes.src_node_id).where(ObjectPushSession.expires_at > now())
    soon = time.time() + HEARTBEAT_DEFAULT_INTERVAL
    late = (Node.status == NodeStatus.ONLINE) & (Node.online_until < soon) & Node.node_id.in_(uploading)
    with state.session() as session:
        if session.scalar(select(Node.node_id).where(late)) is not None:  # most calls then take no lock
            session.execute(update(Node).where(late).values(online_until=soon + HEARTBEAT_DEFAULT_INTERVAL))
    original(state, *more, **named)


def _drop_uploads(state: Any, condition: Any) -> None:
    with state.session() as session:
        for _, upload in session.execute(_UPLOADS.where(condition)).all():
            state._cleanup_push_session(upload, cleanup_messages=True)


class OwnAccountsOnly(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    """An HTTP protocol that drops connections from accounts that `UMBEL_CONTROL_USERS` doesn't list.

    The SuperLink's Control API runs code and has no authentication, so other users of the machine must not reach it.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        peer = transport.get_extra_info("peername")
        owner = owner_of(peer, transport.get_extra_info("sockname")) if peer else None
        if str(owner) not in os.environ[USERS_VARIABLE].split():
            transport.abort()


def serve(run: Callable[..., None], **given: Any) -> None:
    """Patch `uvicorn.run` to limit Flower's listener to the allowed accounts, and to open the sites' HTTPS port."""
    options: dict[str, Any] = {"access_log": False}  # the log would have a line for each poll
    if USERS_VARIABLE in os.environ:
        options["http"] = OwnAccountsOnly
    if address := os.environ.get(PUBLIC_VARIABLE):
        open_public_port(address, **given)
    run(**given | options)


def apply() -> None:
    """Install the patches in this process. Call this before the SuperLink starts."""
    pragmas = dict(target(sql_mixin, "SQLITE_PRAGMAS")) | {"busy_timeout": LOCK_SECONDS * 1000}
    vars(sql_mixin)["SQLITE_PRAGMAS"] = tuple(pragmas.items())
    store = target(object_store_factory, "SqlObjectStore")
    target(store, "put", "self", "object_id", "object_content")
    target(store, "get", "self", "object_id")
    target(store, "_mutation_session")
    vars(object_store_factory)["SqlObjectStore"] = FileObjectStore
    target(SqlLinkState, "_cleanup_push_session")
    changes: dict[str, tuple[Callable[..., Any], list[str]]] = {
        "get_message_res": (whole_replies, ["message_ids", "run_id"]),
        "store_message_res": (keep_reply, ["message"]),
        "get_message_ins": (forget_lost_instructions, ["node_id"]),
        "delete_messages": (delete_with_objects, ["message_ins_ids"]),
        "_check_and_tag_offline_nodes": (keep_uploaders_online, ["node_ids"]),
    }
    for name, (change, parameters) in changes.items():
        setattr(SqlLinkState, name, partialmethod(change, target(SqlLinkState, name, "self", *parameters)))
    tell_revoked_sites()
    await_slow_pings()
    # If Flower started its listener in another way, the listener would be open to every account of this machine.
    require_use(import_module("flwr.superlink.cli.flower_superlink"), "_run_superlink_http_api", "uvicorn", "run")
    vars(uvicorn)["run"] = partial(serve, uvicorn.run)
