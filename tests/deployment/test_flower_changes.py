"""The changes to Flower that need no federation to show."""

from flwr.supercore.constant import TaskType
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState

from umbel.transport.flower.supernode import pull_whole


def test_a_supernode_keeps_only_its_latest_tasks():
    state = InMemoryNodeState(store := InMemoryObjectStore())

    def pull(*, state, object_store):
        state.create_task(task_type=TaskType.CLIENT_APP, run_id=1, fab_hash="")
        return 1

    assert {pull_whole(pull, state=state, object_store=store) for _ in range(100)} == {1}
    assert 0 < len(state.get_tasks()) < 10
