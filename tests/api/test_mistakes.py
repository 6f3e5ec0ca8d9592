"""The mistakes that people make in a task, a codec or an aggregator of their own, and what they are told."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import umbel
from tests.support.errors import logged, raises
from tests.support.runs import CLIENT_DP, PROVIDER_DP, blobs, simulate
from tests.support.tasks import Blobs, Tied


class Float(Blobs):
    def loss(self, model, batch):
        return super().loss(model, batch)["loss"].item()


class Unreduced(Blobs):
    def loss(self, model, batch):
        return model(batch[0]).sum(1)


class Nameless(Blobs):
    def score(self, model, batch):
        return model(batch[0]).mean()


class Remembering(Blobs):
    def load(self, split):
        self.mean = 3


class Lost(Blobs):
    def load(self, split):
        return Path("no-such.csv").read_text()


class Unencoded(umbel.Codec):
    def encode(self, update, context):
        return update

    def read(self, reader, context):
        return reader.tensor(context.layout.size)


class Halved(Unencoded):
    def encode(self, update, context):
        return update.half().numpy().tobytes()


class Scalar(umbel.Aggregator):
    def begin(self):
        return self

    def add(self, update, weight):
        pass

    def result(self):
        return torch.zeros(())


class Regression(Blobs):
    headline = "mae"

    def score(self, model, batch):
        return {"mae": (1 - model(batch[0]).softmax(1)[range(len(batch[1])), batch[1]]).mean()}

    def predict(self, model, source, out):
        (out / "answer.txt").write_text("42")


class Misspelt(Blobs):
    headline = "acc"


@pytest.mark.parametrize(
    ("key", "kind", "expected"),
    [
        ("task.name", Float, ("wrong-return-type", "Float.loss")),
        ("task.name", Unreduced, ("wrong-return-type", "Unreduced.loss")),
        ("task.name", Nameless, ("unnamed-metrics", "Nameless.score")),
        ("task.name", Remembering, ("sets-attribute", "self.mean", "cached_property")),
        ("task.name", Lost, ("unreadable-file", "no-such.csv", "task.path")),
        ("uplink.codec", Unencoded, ("not-bytes", "Unencoded.encode")),
        ("downlink.codec", Unencoded, ("not-bytes", "Unencoded.encode")),
        ("uplink.codec", Halved, ("codec-misreads-itself", "Halved")),
        ("strategy.aggregate", Scalar, ("not-a-vector", "Scalar")),
    ],
)
def test_the_message_names_the_method_at_fault(key, kind, expected):
    with raises(*expected):
        simulate({key: kind})


def test_an_error_as_headline_is_best_where_it_is_lowest():
    result = simulate({"task.name": Regression})
    errors = [line["test_mae"] for line in result.metrics]
    assert result.best == {"round": 3, "figure": "test_mae", "value": min(errors), "lowest": True}
    assert umbel.evaluate(result, best=True)["test_mae"] == pytest.approx(min(errors))
    assert [path.read_text() for path in umbel.predict(result, ".")] == ["42"]


def test_a_headline_that_is_no_figure_is_pointed_out_once(caplog):
    assert simulate({"task.name": Misspelt}).best == {}
    assert ["'acc'" in each and "test_accuracy" in each for each in logged(caplog, "unknown-headline")] == [True]


def test_a_bug_shows_once_however_many_sites_meet_it(caplog):
    with pytest.raises(umbel.RunError):
        simulate({"task.raising_groups": list(range(24))})
    assert caplog.text.count("Traceback") == 1


def test_a_run_that_failed_at_once_gives_way_unless_it_spent_privacy():
    for folder, privacy in (("plain", {}), ("private", PROVIDER_DP)):
        with raises("unnamed-metrics", "Nameless.score"):
            simulate(privacy | {"task.name": Nameless}, out=folder)
    assert len(simulate(out="plain").metrics) == 3
    for folder in ("plain", "private"):
        with raises("out-holds-run"):
            simulate(out=folder)


def test_the_docs_way_to_load_an_export_gives_the_runs_scores():
    result = simulate(CLIENT_DP | {"task.model": "tied", "privacy.batchnorm": "groupnorm"})
    umbel.export(result)
    page = Path(umbel.__file__).parents[1].joinpath("docs/own-task.md").read_text()
    model = Tied()
    names = {"model": model, "json": json, "nn": nn, "load_file": load_file, "Path": Path}
    exec(page.split("```python\n# with `model`")[1].split("\n", 1)[1].split("```")[0], names)
    task = Blobs()
    loss = task.score(model.eval(), task.load("test").examples.tensors)["loss"].item()
    assert loss == pytest.approx(result.metrics[-1]["test_loss"], abs=1e-5)


def test_a_task_in_a_script_is_refused_before_other_processes_start():
    script = f"""
import umbel
from tests.support.errors import raises
from tests.support.tasks import Blobs
class Mine(Blobs): pass
for run, more in ((umbel.demo, {{}}), (umbel.simulate, {{"simulation.engine": "ray"}})):
    try:
        run({blobs()}, overrides={{"task.name": Mine}} | more)
    except umbel.UsageError as error:
        print(error)
"""
    environment = {"PYTHONPATH": blobs()["import_path"]}
    said = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert (said.count("Move the class"), Path("runs").exists()) == (2, False)
