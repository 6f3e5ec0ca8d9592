"""What every built-in task must declare, and that it learns."""

import pytest
import torch

import umbel
from tests.support.recipes import tiny
from umbel.common.config.schema import TaskConfig
from umbel.experiment import load_experiment
from umbel.tasks import TASKS
from umbel.tasks.context import ModelContext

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


def test_a_federation_learns_its_data(kind, tmp_path):
    """A round's loss is taken as it trains, so the first is near an untrained model's."""
    changes = {"clients.count": 2, "rounds": 4, "train.steps": 8, "train.optimizer": "adamw", "train.lr": 0.01}
    changes |= {"train.batch_size": 4, "evaluate.central": False} | (
        {"train.lr": 0.05} if kind.name == "tabular" else {}
    )
    result = umbel.simulate({"task": {"name": kind.name}}, overrides=tiny(kind.name, tmp_path) | changes)
    assert result.metrics[-1]["train_loss"] < 0.75 * result.metrics[0]["train_loss"]


def test_it_trains_on_its_made_up_examples_without_reading_data(kind, tmp_path):
    changes = tiny(kind.name, tmp_path) | ({"task.vision_path": None} if kind.name == "docvqa" else {})
    config = load_experiment({"task": {"name": kind.name}}, changes).config
    context = ModelContext(config, torch.device("cpu"), task_keys={"path": None})
    batch = context.task.batch(context.task.made_up_examples(), torch.zeros(3, dtype=torch.long), training=True)
    context.losses(context.model, batch)["loss"].backward()
    assert any(each.grad is not None and each.grad.any() for each in context.model.parameters())
