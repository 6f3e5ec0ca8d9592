"""Each built-in task trains, resumes, predicts and exports on a pretended GPU."""

from pathlib import Path

import pytest
from PIL import Image

import umbel
from tests.support import tables
from tests.support.pages import write_receipts
from tests.support.pretended_gpus import ON_GPU, pretended_gpus
from tests.support.recipes import tiny
from umbel.tasks import TASKS

pytestmark = pytest.mark.slow
SHORT = {"rounds": 1, "train.steps": 1, "train.batch_size": 2, "clients.count": 2}
LORA = {"lora.rank": 2}
# What each task needs beyond its tiny recipe.
CHANGES = {
    "image": {"task.model": "cnn", "task.augment": True},
    "text": {"evaluate.central": False},
    "causal-lm": LORA | {"task.new_tokens": 2},
    "docvqa": LORA,
}


def input_for(name):
    """Write something for the task to predict from, and return its path."""
    match name:
        case "image":
            Image.new("L", (8, 8), 99).save("digit.png")
            return "digit.png"
        case "tabular":
            return "study.csv"
        case "text" | "causal-lm":
            Path("prompts.txt").write_text("to be\n")
            return "prompts.txt"
        case "segmentation":
            return "data/a/imagesTs/case10.nii.gz"
        case "docvqa":
            return write_receipts(Path("asked")) / "test.jsonl"


def assert_whole_life(table, changes, source):
    with pretended_gpus():
        result = umbel.resume(umbel.simulate(table, overrides=changes | ON_GPU), overrides={"rounds": 2})
        predictions = umbel.predict(result, source)
        exported = umbel.export(result, merged="lora.rank" in changes)
    assert [line["round"] for line in result.metrics] == [1, 2]
    assert predictions
    assert list(exported.rglob("*.safetensors"))


@pytest.mark.parametrize("name", [name for name in TASKS.builtin if name != "synthetic"])  # which has no files
def test_a_task_trains_resumes_predicts_and_exports(name, tmp_path):
    changes = tiny(name, tmp_path) | SHORT | CHANGES.get(name, {})
    assert_whole_life({"task": {"name": name}}, changes, input_for(name))


def test_a_survival_model_trains_resumes_predicts_and_exports():
    path = tables.write_table("study.csv", tables.survival_study())
    outcome = {"task.kind": "survival", "task.target": None, "task.time": "time", "task.event": "status"}
    assert_whole_life(tables.experiment(path), outcome | {"rounds": 1}, path)
