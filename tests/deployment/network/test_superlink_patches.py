"""What the SuperLink makes of a revoked key and of a slow upload, on a real database."""

import datetime
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from flwr.app import Array
from flwr.server.superlink.linkstate.sql_linkstate import SqlLinkState
from flwr.supercore.error import FlowerError
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supercore.state.schema.corestate_models import ObjectPushSession, ObjectPushSessionRoot
from flwr.supercore.state.schema.linkstate_models import MessageRes, Node
from flwr.supercore.utils import uint64_to_int64
from sqlalchemy import insert, update

from umbel.common.storage.notices import Admissions
from umbel.deployment.certificates import read_public_key
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.provisioning import provision
from umbel.deployment.superlink import SuperLink
from umbel.transport.flower import control
from umbel.transport.flower.fleet import KEY_REVOKED
from umbel.transport.flower.revocation import activate_unless_revoked
from umbel.transport.flower.slow_links import UPLOAD_CHUNK_BYTES, upload_in_small_chunks
from umbel.transport.flower.superlink import keep_uploaders_online


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    state = SqlLinkState(str(tmp_path_factory.mktemp("link") / "link.db"), SimpleNamespace(), InMemoryObjectStore())
    state.initialize()
    return state


def online_node(state, key):
    node = state.create_node("owner", "owner", key, 30)
    assert state.activate_node(node, 30)
    return node


def test_only_a_recorded_revocation_is_called_one(state):
    online_node(state, b"crashed")
    state.delete_node("owner", online_node(state, b"revoked"))

    def sign_in(key):
        return activate_unless_revoked(lambda **_: "left to Flower", SimpleNamespace(public_key=key), state)

    assert [sign_in(key) for key in (b"not yet registered", b"crashed", b"")] == ["left to Flower"] * 3
    with pytest.raises(FlowerError) as caught:
        sign_in(b"revoked")
    assert caught.value.public_details == KEY_REVOKED


def test_a_node_without_heartbeats_stays_online_only_while_its_upload_makes_progress(state):
    nodes = {name: online_node(state, name.encode()) for name in ("uploading", "stalled", "idle")}
    with state.session() as session:
        for name, seconds in (("uploading", 100), ("stalled", -1)):
            end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)
            for table, row in (
                (MessageRes, {"message_id": name, "src_node_id": uint64_to_int64(nodes[name])}),
                (ObjectPushSession, {"session_id": name, "run_id": 1, "expires_at": end, "pending_count": 3}),
                (ObjectPushSessionRoot, {"session_id": name, "root_object_id": name}),
            ):
                session.execute(insert(table).values(row))
        session.execute(update(Node).values(online_until=time.time() - 1))
    keep_uploaders_online(state, SqlLinkState._check_and_tag_offline_nodes)
    assert [node.public_key for node in state.get_node_info(statuses=["online"])] == [b"uploading"]


def test_a_site_cuts_its_reply_into_small_chunks(monkeypatch):
    monkeypatch.setattr("flwr.app.message.array.FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE", 5 << 20)  # undoes the patch after
    upload_in_small_chunks()
    size = 2 * UPLOAD_CHUNK_BYTES + 1
    chunks = Array("uint8", (size,), "umbel", bytes(size)).slice_array()
    assert [len(chunk.data) for _, chunk in chunks] == [UPLOAD_CHUNK_BYTES, UPLOAD_CHUNK_BYTES, 1]


def test_a_key_file_that_is_being_restored_revokes_nobody_and_a_deleted_one_does():
    provision(Path("federation"), address="localhost", sites=["east", "north"])
    folder = CoordinatorFolder(Path("federation/coordinator"))
    files = sorted(folder.path.glob("sites/*.pub"))
    nodes = [control.Node(n, file.stem, read_public_key(file), "online", "", None) for n, file in enumerate(files)]
    revoked = []
    client = SimpleNamespace(nodes=lambda: nodes, unregister=revoked.append)
    link = SuperLink(folder, None, client, Path("log"), insecure=False)
    files[0].parent.rename("elsewhere")
    link.tend()
    Path("elsewhere").rename(files[0].parent)
    files[0].write_text("")
    link.tend()
    assert (revoked, folder.notices.admissions()) == ([], Admissions(frozenset(["east", "north"]), {}))
    files[1].unlink()
    link.tend()
    assert (revoked, folder.notices.admissions()) == ([1], Admissions(frozenset(["east"]), {1: "north"}))
