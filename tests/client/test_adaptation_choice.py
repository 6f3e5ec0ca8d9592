"""Which of its adapted models a site keeps."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import umbel
from tests.support.errors import logged, raises
from tests.support.runs import ROOT, simulate
from tests.support.sites import Line
from umbel.client.adaptation import Adaptation, Candidate
from umbel.client.data import Share
from umbel.common.config.schema import AdaptConfig
from umbel.common.config.settings import parse
from umbel.common.wire.binary import sized
from umbel.common.wire.frames import Action
from umbel.server.folder import RunFolder

QUICK = {"clients.holdout": 0.4, "rounds": 1, "adapt.epochs": 1, "adapt.alone_epochs": 1, "adapt.fisher_examples": 2}


class Scripted(Adaptation):
    """Adaptation in which a model is a list of its results on the examples, and the metric is their mean."""

    def __init__(self, results, *, headline="accuracy", providers=None, metric=np.mean, **settings):
        self._results = {method: np.array(values, float) for method, values in results.items()}
        self._metric = metric
        everything = np.arange(len(self._results["global"]))
        task = SimpleNamespace(headline=headline, costs={"rmse"})
        context = SimpleNamespace(task=task, config=SimpleNamespace(train=SimpleNamespace(lr=1)), initial=None)
        share = Share(everything, everything, everything)
        data = SimpleNamespace(data=SimpleNamespace(providers=providers), share=lambda site: share)
        trainer = SimpleNamespace(first_site_only=[])
        super().__init__(trainer, context, data, "north", AdaptConfig(**settings), batch_size=1)

    def chosen(self):
        return self.choose(self._results["global"], [])[0]

    def _train(self, name, *_):
        return self._validated(self._results[name], []) if name in self._results else None

    _adapt = _train

    def _score(self, candidate: Candidate, indices):
        return {self._context.task.headline: self._metric(candidate.weights[indices])}


def right(count, of=20):
    return [1] * count + [0] * (of - count)


CLOSE = {"global": right(10), "alone": right(12), "fine-tune": right(10), "ewc": right(11)}
CLEAR = CLOSE | {"alone": right(19), "ewc": right(18)}


@pytest.mark.parametrize(
    ("results", "settings", "expected"),
    [
        (CLOSE, {}, "fine-tune"),
        (CLEAR, {}, "alone"),
        (CLEAR | {"ewc": right(20)}, {}, "ewc"),
        (CLOSE, {"significance": 1}, "alone"),
        (CLOSE, {"prefer": "global"}, "global"),
        (CLOSE, {"methods": ["ewc", "fine-tune"]}, "ewc"),
        (CLOSE, {"methods": []}, "global"),
        (CLOSE, {"prefer": "distil"}, "global"),  # it gave no model
        (CLEAR, {"headline": "rmse"}, "fine-tune"),
        (CLEAR | {"fine-tune": right(20)}, {"headline": "rmse"}, "global"),
        (CLEAR, {"providers": np.arange(20) // 10}, "fine-tune"),  # one patient has the whole lead
        (CLEAR, {"providers": np.arange(20) % 5}, "alone"),  # five patients agree
        (CLOSE | {"fine-tune": [np.nan] * 20}, {}, "alone"),
        (CLEAR, {"metric": lambda _: np.nan}, "fine-tune"),
        ({"global": [1], "fine-tune": [0]}, {}, "fine-tune"),
    ],
)
def test_a_site_leaves_the_preferred_method_only_for_a_clearly_better_one(results, settings, expected):
    assert Scripted(results, **settings).chosen() == expected


@pytest.mark.parametrize("matched", [True, False])
def test_training_alone_does_not_win_merely_by_its_longer_training(matched):
    barely_trained = {"rounds": 1, "train.lr": 0.05, "clients.count": 2, "clients.holdout": 0.4}
    run = umbel.simulate("digits", overrides=barely_trained | {"simulation.engine": "local"})
    only_fine_tuning = {"adapt.methods": ["fine-tune"]}
    found = umbel.adapt(run, overrides=only_fine_tuning | ({} if matched else {"adapt.match_alone": False}))
    assert all(site["chosen"] == "fine-tune" for site in found["sites"].values()) == matched
    assert (found["means"]["fine-tune"] > found["means"]["alone"] - 0.03) == matched


def test_more_rivals_need_a_larger_lead():
    results = {"global": right(10), "alone": right(14), "fine-tune": right(10)}
    assert Scripted(results, methods=["fine-tune"]).chosen() == "alone"
    assert Scripted(results).chosen() == "fine-tune"


def test_a_metric_that_fails_on_a_part_of_the_examples_keeps_the_preferred_method(caplog):
    assert Scripted(CLEAR, metric=lambda values: values.reshape(20).mean()).chosen() == "fine-tune"
    assert logged(caplog, "no-paired-test")


def test_on_few_examples_the_choice_beats_taking_the_best_on_validation():
    generator = np.random.default_rng(0)
    chances = {"global": 0.8, "alone": 0.8, "fine-tune": 0.88, "freeze-base": 0.86, "ewc": 0.86, "distil": 0.8}
    sites = [{method: generator.random(18) < chance for method, chance in chances.items()} for _ in range(100)]
    tested, untested = (
        np.mean([chances[Scripted(site, **settings).chosen()] for site in sites])
        for settings in ({}, {"significance": 1})
    )
    assert tested > 0.877 > 0.87 > untested


def test_a_preferred_method_must_be_one_that_is_tried():
    with raises("invalid-setting", "adapt.methods"):
        parse(AdaptConfig, {"prefer": "ewc", "methods": ["fine-tune"]}, section="adapt")


@pytest.fixture
def rules(monkeypatch):
    """The rule by which each site that adapts makes its choice."""
    found, honest = [], Adaptation.choose

    def choose(self, *model):
        found.append((self._config.prefer, self._config.significance))
        return honest(self, *model)

    monkeypatch.setattr(Adaptation, "choose", choose)
    return found


def test_a_half_finished_adaptation_keeps_its_rule_and_one_that_has_not_begun_gets_the_test(rules):
    stored = ROOT / "tests/fixtures/2c1c7ae/runs/adaptation/run"
    half = shutil.copytree(stored, Path("half"))
    for path in [*half.glob("checkpoint/adaptation/*/site-1.json"), *half.rglob("site-1/scores.json")]:
        path.unlink()
    chosen = json.loads((stored / "adaptation.json").read_text())["sites"]["site-1"]["chosen"]
    assert umbel.adapt(half)["sites"]["site-1"]["chosen"] == chosen
    umbel.adapt(half)
    assert rules == [("global", 1)]
    fresh = shutil.copytree(stored, Path("fresh"))
    shutil.rmtree(fresh / "checkpoint/adaptation")
    assert RunFolder(fresh).config().adapt.significance == AdaptConfig().significance


def test_a_new_adaptation_uses_the_test_also_when_it_is_resumed(rules):
    folder = simulate(QUICK | {"adapt.methods": ["fine-tune"]}).folder
    umbel.adapt(folder)
    assert rules == [(None, AdaptConfig().significance)] * 3
    assert RunFolder(folder).config().adapt.significance == AdaptConfig().significance


def test_a_request_that_a_site_stored_without_a_rule_takes_the_best_on_validation(rules):
    line = Line(QUICK)
    line.join()
    body = sized(b'{"methods": [], "alone_epochs": 1}') + line.downlink.body()
    line.send(replace(line.instruction(), action=Action.ADAPT), body)
    assert rules == [("global", 1)]
