"""Each site's results, the comparison of a study, and the model card."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import umbel
from tests.metrics.draws import added
from tests.support.runs import lines, rows, same_bits, simulate, weights
from tests.support.tables import experiment, study, train, write_table
from umbel.metrics import intervals_of, pooled_metrics
from umbel.tasks.base import Data

AT_SITES = {"evaluate.sites": True, "task.test_share": 0.4}
HOSTILE = '=cmd|<img src=x onerror="alert(1)">'


def predictions(count, classes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator)
    return (torch.randn(count, classes, generator=generator) + torch.eye(classes)[labels]).round(decimals=1), labels


@pytest.mark.parametrize("classes", [2, 4])
def test_a_classifiers_metrics_are_scikit_learns(classes):
    logits, labels = predictions(300, classes)
    chances = logits.double().softmax(1).numpy()
    guesses = chances.argmax(1)
    expected = {
        "loss": metrics.log_loss(labels, chances),
        "auroc": metrics.roc_auc_score(labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr"),
        "f1": metrics.f1_score(labels, guesses, average="binary" if classes == 2 else "macro"),
    }
    if classes == 2:
        expected |= {"sensitivity": metrics.recall_score(labels, guesses)}
        expected |= {"specificity": metrics.recall_score(labels, guesses, pos_label=0)}
    found = umbel.classification_metrics(logits, labels)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=2e-3)


def test_the_overall_auroc_is_not_a_mean_of_the_sites():
    logits, labels = predictions(600, 2)
    logits[:300, 1] += 4
    sites = [umbel.classification_metrics(logits[part], labels[part]) for part in torch.arange(600).chunk(2)]
    pooled = metrics.roc_auc_score(labels, logits[:, 1] - logits[:, 0])
    assert pooled_metrics(None, added(each.sums() for each in sites))["auroc"] == pytest.approx(pooled, abs=0.005)
    assert np.mean([each["auroc"] for each in sites]) > pooled + 0.1


@pytest.mark.parametrize("plain", [False, True], ids=["sums", "parts"])
def test_an_interval_covers_the_truth_about_19_times_in_20(plain):
    truth = umbel.classification_metrics(*predictions(200_000, 2, seed=999))["accuracy"]
    covered = 0
    for seed in range(40):
        logits, labels = predictions(100, 2, seed)

        def evaluate(part, logits=logits, labels=labels):
            return umbel.classification_metrics(logits[part], labels[part])

        everyone = np.arange(100)
        whole = dict(evaluate(everyone)) if plain else evaluate(everyone)
        low, high = intervals_of(whole, evaluate, Data(everyone), everyone)["accuracy"]
        assert 0.08 < high - low < 0.4
        covered += low <= truth <= high
    assert covered >= 35


def test_few_patients_or_no_spread_give_no_interval():
    everyone = np.arange(40)
    assert (
        intervals_of(
            {"mean": 19.5}, lambda part: {"mean": part.mean()}, Data(everyone, providers=everyone % 3), everyone
        )
        == {}
    )
    assert intervals_of({"accuracy": 1.0}, lambda _: {"accuracy": 1.0}, Data(everyone), everyone) == {}


def test_an_undefined_metric_is_shown_with_its_cause(caplog):
    frame = study()
    frame.loc[frame.hospital == "south", "ill"] = 1
    run = train(write_table("study.csv", frame), AT_SITES)
    results = json.loads((run.folder / "sites.json").read_text())
    south = results["sites"]["south"]
    assert south["metrics"]["auroc"]["undefined"] == "the examples are all of one class"
    assert results["summary"]["auroc"]["undefined_at"] == ["south"]
    assert results["summary"]["auroc"]["overall"] == pytest.approx(run.metrics[-1]["test_auroc"], abs=0.001)
    assert "unscored" in {event["kind"] for event in lines(run.folder / "events.jsonl")}
    assert "all of one class" in caplog.text
    assert "all of one class" in (run.folder / "report.html").read_text()


def test_any_task_gets_results_and_a_card_and_can_be_scored_later():
    run = simulate({"clients.holdout": 0.4}).folder
    found = umbel.evaluate(run, sites=True)
    sites = json.loads((run / "sites.json").read_text())["sites"].values()
    accuracies, sizes = zip(*((each["metrics"]["accuracy"]["value"], each["n"]) for each in sites), strict=True)
    assert found["site_test_accuracy"] == pytest.approx(np.average(accuracies, weights=sizes))
    umbel.export(run, out="model")
    card = Path("model/model_card.md").read_text()
    assert all(
        words in card for words in ("site-2", "worst site", "No differential privacy", torch.__version__.split("+")[0])
    )
    assert str(Path.cwd()) not in card


def test_a_comparison_trains_on_the_same_patients():
    frame = study()
    found = umbel.compare(experiment(write_table("study.csv", frame), AT_SITES), out="compared")
    sizes = [
        {site: own["n"] for site, own in each["sites"].items()} for each in (found["pooled"], *found["alone"].values())
    ]
    assert sizes == [sizes[0]] * 4
    assert sizes[0] == pytest.approx({"east": 32, "north": 32, "south": 32}, abs=13)  # three standard deviations
    frame.loc[frame.hospital != "east", "ill"] ^= 1
    umbel.compare(experiment(write_table("flipped.csv", frame), AT_SITES | {"task.public": None}), out="flipped")
    alone, federated = (
        [weights(Path(root, row))["weight"] for root in ("compared", "flipped")] for row in ("alone/east", "federated")
    )
    torch.testing.assert_close(*alone, atol=0.05, rtol=0)  # the shared scales differ a little
    assert (federated[0] - federated[1]).abs().max() > 0.5
    before = weights("compared/federated")
    assert umbel.compare(experiment("study.csv", AT_SITES), out="compared") == found
    assert same_bits(before, weights("compared/federated"))


def test_a_cell_and_a_columns_name_stay_text():
    frame = study().replace({"hospital": {"east": HOSTILE}, "smoker": {"never": HOSTILE}})
    frame = frame.rename(columns={"age": HOSTILE}).assign(ill=lambda rows: rows.ill.map({0: HOSTILE, 1: "yes"}))
    config = experiment(write_table("study.csv", frame), AT_SITES | {"rounds": 1})
    Path("out").mkdir()
    umbel.stats(config, out="out/statistics.html")
    umbel.compare(config, out="out/compared")
    umbel.export("out/compared/federated", out="out/model")
    umbel.predict("out/compared/federated", "study.csv", out="out/predicted")
    pages = [*Path("out").rglob("*.html"), Path("out/model/model_card.md")]
    assert all("&lt;img src=x" in page.read_text() for page in (pages[0], pages[-1]))
    assert not any("<img src=x" in page.read_text() for page in pages)
    cells = [
        cell for table in Path("out").rglob("*.csv") for row in rows(table) for pair in row.items() for cell in pair
    ]
    assert any(HOSTILE in cell for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)
    assert len(pd.read_csv("out/predicted/predictions.csv")) == 240
