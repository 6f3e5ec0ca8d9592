"""A user's task can reach every hook that a built-in task uses."""

import ast
import inspect
import re

import numpy as np
import pytest
from PIL import Image

import umbel
from tests.support.runs import EXAMPLE_DP, PROVIDER_DP, ROOT
from tests.tasks.test_script import Plain, simulate, task
from umbel.common.config.catalog import Plugin
from umbel.experiment import load_experiment
from umbel.tasks import TASKS
from umbel.tasks.context import build_task
from umbel.tasks.scoring import Scoring
from umbel.tasks.splits.folds import make_deal

BASES = [each for each in umbel.TableTask.__mro__ if each not in Plugin.__mro__]
MEMBERS = {name for each in BASES for name in [*vars(each), *each.__private_attributes__]} - set(dir(Plugin))
# Private members through whose public name a user's task gets the same.
PUBLIC_NAMES = {
    "_folds": "site_folds",
    "_conventions": "conventions",
    "_run_seed": "run_seed",
    "_split_by_seed": "split_by_seed",
    "_training_sites": "training_sites",
    "_encodings": "column_encodings",
    "declared_categories": "declared_categories",
    "outcome_encodings": "outcome_encodings",
}


def unreachable_members(source):
    """Return the base classes' private members that this code reads or overrides, and that have no public name."""
    names = {getattr(node, key, None) for node in ast.walk(ast.parse(source)) for key in ("attr", "name", "id")}
    private = {name for name in names & MEMBERS if re.match("_[a-z]", name)}
    return {name for name in private if PUBLIC_NAMES.get(name) not in MEMBERS}


@pytest.mark.parametrize("kind", TASKS.builtin.values(), ids=TASKS.builtin)
def test_a_built_in_task_uses_nothing_that_a_users_cannot(kind):
    for each in set(kind.__mro__) - set(umbel.TableTask.__mro__):
        assert unreachable_members(inspect.getsource(inspect.getmodule(each))) == set()


@pytest.mark.parametrize("source", ["self._public_encodings()", "def _public_encodings(self): ..."])
def test_the_check_notices_a_private_member(source):
    assert unreachable_members(source) == {"_public_encodings"}


def test_every_hook_is_in_the_reference_and_documents_its_arguments():
    page = (ROOT / "docs/task-hooks.md").read_text()
    for base in set(BASES) - {Scoring}:
        for name in [name for name in vars(base) if name in MEMBERS and not name.startswith("_")]:
            assert re.search(f"`{name}[`(]", page), name
            if inspect.isroutine(member := getattr(base, name)) and callable(member):
                arguments = inspect.signature(member).parameters.keys() - {"self"}
                assert [each for each in arguments if f"{each}: " not in member.__doc__] == [], name


def test_a_users_task_gets_the_contact_sheet():
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    kind = task(
        Plain,
        class_members=lambda self, data: {str(label): (data.labels == label).numpy() for label in range(3)},
        example_thumbnail=lambda self, example: Image.new("RGB", (4, 4), colours[example[1]]),
    )
    folder = simulate(kind, {"clients.count": 2, "rounds": 1}).folder
    with Image.open(folder / "checkpoint" / "contact-sheet.png") as sheet:
        assert set(colours) <= set(map(tuple, np.asarray(sheet).reshape(-1, 3).tolist()))


@pytest.mark.parametrize("privacy", [PROVIDER_DP, EXAMPLE_DP], ids=["provider", "example"])
def test_a_users_task_can_rule_out_privacy_that_its_preprocessing_would_break(privacy):
    reason = "Inputs are centred on the mean of all the rows."
    kind = task(Plain, why_examples_mix=lambda self: reason)
    with pytest.raises(umbel.UsageError) as caught:
        simulate(kind, privacy)
    assert reason in str(caught.value)
    assert len(simulate(kind).metrics) == 3


def test_a_task_can_read_the_seed_the_kind_of_split_and_a_sites_folds(tmp_path):
    config = load_experiment({"seed": 7, "task": {"name": Plain}}).config
    assert build_task(config).site_folds is None
    make_deal(tmp_path / "deal.json")
    clients = config.clients.model_copy(update={"folds_path": tmp_path / "deal.json", "split": "by-seed"})
    tabular = config.task.model_copy(update={"name": "tabular"})
    built = build_task(config.model_copy(update={"clients": clients, "task": tabular}))
    assert (built.run_seed, built.split_by_seed) == (7, True)
    assert built.site_folds.tested(np.arange(2000), 0.3).mean() == pytest.approx(0.3, abs=0.06)
