"""`Result.model()`, and what happens to a run's weights when the task's code is edited."""

import sys
from pathlib import Path
from types import ModuleType

import pytest
from torch.nn.functional import cross_entropy

import umbel
from tests.support.errors import logged, raises
from tests.support.runs import same_bits, simulate, weights
from tests.support.tasks import Blobs
from umbel.common.storage.state import load_state, save_state
from umbel.server.folder import CHECKPOINT_FORMAT

CELL = """
import torch, umbel
from torch import nn
SCALE = 1.0
x = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
def squash(values):
    return torch.tanh(values)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    def forward(self, inputs):
        return self.layers(squash(inputs))
class Mine(umbel.Task):
    def build_model(self):
        return Net()
    def load(self, split):
        return umbel.Data(torch.utils.data.TensorDataset(x * SCALE, (x[:, 0] > 0).long()))
    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
PREDICT = """
    def predict(self, model, source, out):
        return [self._write(out / "done.txt")]
    def _write(self, path):
        path.write_text("done")
        return path
"""
HARMLESS = CELL.replace(
    "        return Net()", '        """A docstring."""\n        # A comment.\n        return Net()'
)
HARMFUL = [("ReLU", "Sigmoid"), ("torch.tanh", "torch.sigmoid"), ("squash(inputs)", "inputs"), ("= 1.0", "= 9.0")]


@pytest.fixture
def run_cell(monkeypatch):
    """Run code as a notebook does: again and again, in a `__main__` that has no file."""
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    return lambda text: exec(text, vars(notebook))


def train(name="__main__:Mine", *, central=True):
    config = {"rounds": 2, "task": {"name": name}, "train": {"lr": 0.5}, "evaluate": {"central": central}}
    return umbel.simulate(config, overrides={"clients.count": 2, "clients.holdout": 0.3, "simulation.engine": "local"})


def test_the_model_has_the_runs_weights_and_gives_its_test_loss():
    result = simulate({"task.model": "dropout", "rounds": 4, "train.lr": 3.0, "evaluate.best": "test_loss"})
    assert result.best["round"] < 4
    inputs, labels, _ = Blobs().load("test").examples.tensors
    for best, file, number in ((False, "model.safetensors", 4), (True, "best.safetensors", result.best["round"])):
        model = result.model(best=best)
        assert same_bits(model.state_dict(), weights(result, file))
        assert not any(module.training for module in model.modules())
        assert cross_entropy(model(inputs), labels).item() == pytest.approx(result.metrics[number - 1]["test_loss"])


def test_a_sites_model_is_the_one_that_is_exported():
    result = simulate({"algorithm.name": "fedper", "clients.holdout": 0.3})
    own = result.model(site="site-1").state_dict()
    assert same_bits(own, weights(umbel.export(result, site="site-1")))
    assert not same_bits(own, result.model(site="site-0").state_dict())


@pytest.mark.parametrize("central", [True, False])
@pytest.mark.parametrize("edit", HARMFUL, ids=["layer", "helper", "forward", "constant"])
def test_an_edit_that_changes_the_model_is_refused(run_cell, edit, central):
    run_cell(CELL)
    result = train(central=central)
    run_cell(CELL.replace(*edit) + PREDICT)
    uses = [umbel.evaluate, umbel.export, umbel.Result.model]
    for use in (*uses, lambda run: umbel.predict(run, "."), lambda run: umbel.evaluate(run, sites=True)):
        with raises("changed-code", "Mine"):
            use(result)
    assert same_bits(result.model(accept_changed_code=True).state_dict(), weights(result))


@pytest.mark.parametrize("central", [True, False])
def test_comments_a_new_predict_method_and_new_data_block_nothing(run_cell, central):
    run_cell(CELL)
    result = train(central=central)
    run_cell(HARMLESS.replace("manual_seed(0)", "manual_seed(1)") + PREDICT)
    assert umbel.predict(result, ".")[0].read_text() == "done"


def test_a_rewrite_that_computes_the_same_is_accepted(run_cell):
    run_cell(CELL)
    result = train()
    run_cell(CELL.replace("squash(inputs)", "inputs.tanh()").replace("Net", "Network"))
    assert umbel.evaluate(result)["test_loss"] == result.metrics[-1]["test_loss"]


@pytest.mark.parametrize("central", [True, False])
def test_a_checkpoint_without_the_digests_is_checked_by_its_metrics(central, caplog, command, monkeypatch):
    def edit(text):
        Path("edited_task.py").write_text(text)
        sys.modules.pop("edited_task", None)

    monkeypatch.syspath_prepend(Path.cwd())
    edit(CELL)
    result = train("edited_task:Mine", central=central)
    state = load_state(path := result.folder / "checkpoint/server.safetensors", version=CHECKPOINT_FORMAT)
    del state["definition"]
    save_state(path, state, version=CHECKPOINT_FORMAT)
    edit(HARMLESS + PREDICT)
    umbel.predict(result, ".")
    assert len(logged(caplog, "unchecked-code")) == (0 if central else 1)
    edit(CELL.replace(*HARMFUL[0]))
    assert command("evaluate", str(result.folder))[0] == (2 if central else 0)
    assert command("evaluate", str(result.folder), "--accept-changed-code")[0] == 0
