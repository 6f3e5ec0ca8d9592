import pytest

from umbel.algorithms import ALGORITHMS
from umbel.attacks import ATTACKS
from umbel.common.codecs import CODECS
from umbel.tasks import TASKS


@pytest.mark.parametrize("catalog", [TASKS, ALGORITHMS, CODECS, ATTACKS])
def test_each_built_in_plugin_is_found_alone_and_a_subclass_under_its_name_is_not_built_in(catalog):
    for name, kind in catalog.builtin.items():
        imitation = type(kind.__name__, (kind,), {"name": name, "__module__": kind.__module__})
        assert (catalog.find_builtin(name), catalog.is_builtin(kind)) == (kind, True)
        assert not catalog.is_builtin(imitation)


@pytest.mark.parametrize("name", ["base", "lora", "causal_lm", "image.task", "", "..", "my_task:MyTask"])
def test_a_modules_name_is_not_a_plugins(name):
    assert TASKS.find_builtin(name) is None
