"""The SuperLink's store of large objects, on a real database."""

import random

import pytest
from flwr.app import Array
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store import NoObjectInStoreError

from tests.support.runs import wait_for
from umbel.transport.flower.objects import FileObjectStore

SIZE = 6_000_000  # two chunks
ARRAY = Array("uint8", (SIZE,), "umbel", random.Random(0).randbytes(SIZE))
CONTENTS = {key: each.deflate() for key, each in get_all_nested_objects(ARRAY).items()}
CHUNK = max(CONTENTS, key=lambda key: len(CONTENTS[key]))


@pytest.fixture
def store(tmp_path):
    store = FileObjectStore(str(tmp_path / "link.db"))
    store.initialize()
    yield store
    store.closed.set()


def filled(store):
    for key in store.preregister(1, get_object_tree(ARRAY)):
        store.put(key, CONTENTS[key])
    return store


def held(store):
    return {key: store.get(key) for key in CONTENTS}


def test_large_objects_come_back_whole_and_never_enter_the_database(store, tmp_path):
    filled(store)
    assert held(store) == CONTENTS
    assert not any(CONTENTS[CHUNK][1000:1032] in path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    assert store.folder.stat().st_mode & 0o077 == 0


def test_the_files_of_deleted_objects_go_by_themselves(store):
    filled(store)
    assert len(list(store.folder.iterdir())) == 2
    store.delete(ARRAY.object_id)
    assert store.get(CHUNK) is None
    wait_for(lambda: not any(store.folder.iterdir()), seconds=60)


def test_a_deletion_that_is_rolled_back_loses_nothing(store):
    filled(store)
    with pytest.raises(InterruptedError), store.session():  # noqa: PT012
        store.delete(ARRAY.object_id)
        raise InterruptedError
    store.sweep()
    assert held(store) == CONTENTS


def test_a_wrong_or_unannounced_object_leaves_no_file(store):
    with pytest.raises(NoObjectInStoreError):
        store.put(CHUNK, CONTENTS[CHUNK])
    store.preregister(1, get_object_tree(ARRAY))
    for key, content in ((CHUNK, CONTENTS[CHUNK][:-1]), ("../outside", CONTENTS[CHUNK]), (CHUNK, b"in a file")):
        with pytest.raises(ValueError, match="another hash"):
            store.put(key, content)
    assert not any(store.folder.iterdir())


def test_an_object_that_the_disk_refused_is_still_awaited(store):
    store.preregister(1, get_object_tree(ARRAY))
    store.folder.rmdir()
    with pytest.raises(FileNotFoundError):
        store.put(CHUNK, CONTENTS[CHUNK])
    assert store.get(CHUNK) == b""


def test_a_file_that_a_power_cut_has_cut_is_never_handed_out(store):
    (filled(store).folder / CHUNK).write_bytes(b"cut")
    store.initialize()
    assert held(filled(store)) == CONTENTS
