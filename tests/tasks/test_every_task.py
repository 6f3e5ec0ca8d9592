"""What every built-in task must declare. A slip here would let a server set what only a site may."""

import pytest

from umbel.common.config import TaskConfig
from umbel.tasks import TASKS

pytestmark = pytest.mark.parametrize("kind", TASKS.builtin.values(), ids=TASKS.builtin)


def test_its_declared_keys_are_its_fields(kind):
    everything_set = dict.fromkeys(kind.model_fields, "folder")
    declared = {*kind.site_keys, *kind.pretrained_keys, *kind.split_keys, *kind.loading_keys(everything_set)}
    assert declared <= set(kind.model_fields)


def test_its_paths_are_named_so_that_they_count_from_the_experiment_file(kind):
    paths = {key for key, field in kind.model_fields.items() if "Path" in str(field.annotation)}
    assert paths == {key for key in kind.model_fields if key == "path" or key.endswith("_path")}


def test_its_keys_are_described_and_survive_the_resolved_config(kind):
    assert all(field.description for field in kind.model_fields.values())
    task = TASKS.build(TaskConfig(name=kind.name), section="task")
    assert TASKS.build(TaskConfig(name=kind.name, **task.table()), section="task") == task
