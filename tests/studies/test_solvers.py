"""Studies, sweeps and comparisons of a table's model, which has Newton's method unless it asks for training."""

import os
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import umbel
from tests.support.data import require
from tests.support.errors import raises
from tests.support.runs import ROOT, rows
from tests.support.tables import experiment, study, write_table
from umbel.common.config.recipes import study_path
from umbel.common.config.settings import read_toml
from umbel.server.folder import RunFolder


def exact(frame=None, changes=None):
    path = write_table("study.csv", study() if frame is None else frame)
    return experiment(path, {"train": None, "rounds": None, **(changes or {})})


def solver_of(folder):
    return RunFolder(Path(folder)).config().task.options.get("solver")


def never(*_):
    raise AssertionError("a finished run is made again")


def test_a_study_fits_on_all_training_rows_goes_on_and_notices_a_train_section():
    config = exact()
    file = {"experiment": config, "published": {"source": "A paper", "rows": {"Theirs": [0.7, 0.1]}}}
    own, published = umbel.study(file, out="study", workers=1)
    assert own["test_auroc"] == umbel.simulate(config).metrics[-1]["test_auroc"]
    assert (published["row"], published["test_auroc"], published["runs"]) == ("Theirs (published)", 0.7, 0)
    assert umbel.study(file, out="study", on_round=never) == [own, published]


def test_a_sweep_over_a_rate_gets_gradient_descent_also_at_the_default_rate():
    config = exact(changes={"rounds": 1})
    umbel.sweep(config, out="swept")
    assert solver_of("swept/all/seed=0") == "newton"
    rate = RunFolder(Path("swept/all/seed=0")).config().train.lr
    umbel.sweep(config, overrides={"train.lr": rate}, out="swept")
    umbel.sweep(config, grid={"train.lr": [0.1]}, out="swept")
    assert [solver_of(f"swept/{name}/seed=0") for name in ("all", "train.lr=0.1")] == [None, None]


def test_cross_validation_picks_the_penalty_and_only_that_one_meets_the_test_rows():
    file = {"experiment": exact(), "tune": {"task.penalty": [1e6, 1]}, "table": {"folds": 2, "metric": "loss"}}
    (line,) = umbel.study(file, out="study", workers=1)
    runs = rows("study/runs.csv")
    means = [statistics.mean(float(run["validation"]) for run in runs[first : first + 2]) for first in (0, 2)]
    assert (line["task.penalty"], means[1] < means[0]) == (1, True)
    assert [(run["folder"], float(run["test"])) for run in runs if run["test"]] == [
        ("all/task.penalty=1/seed=0", line["test_loss"])
    ]


def test_a_comparison_pairs_the_models_and_a_site_without_a_fit_gets_a_ridge():
    frame = study()
    frame.loc[(frame.hospital == "east") & (frame.smoker == "current"), "ill"] = 1
    frame["part"] = np.where(np.arange(len(frame)) % 4, "train", "test")
    config = exact(frame, {"task.split_column": "part"})
    found = umbel.compare(config, out="compared")
    table = {next(iter(row.values())): list(row.values()) for row in rows("compared/comparison.csv")}
    assert float(table["east alone, with a ridge"][1]) > 0.6
    assert "'smoker'" in found["alone"]["east"]["ridge"]
    aurocs = []
    for name in ("federated", "alone/north"):
        (path,) = umbel.predict(f"compared/{name}", "study.csv", out=name)
        aurocs.append(roc_auc_score(frame.ill[::4], pd.read_csv(path)["probability 1"][::4]))
    gap = found["alone"]["north"]["difference"]["metrics"]["auroc"]
    assert gap["low"] < gap["difference"] == pytest.approx(aurocs[0] - aurocs[1], abs=1e-3)
    assert (" to " in table["north alone"][-1], table["federated"][-1]) == (True, "")
    assert found["pooled"]["difference"]["metrics"]["auroc"]["difference"] == pytest.approx(0, abs=1e-6)
    assert umbel.compare(config, out="compared", on_round=never) == found


def test_the_parts_of_a_study_are_checked_before_any_run():
    parts = {"one": {"experiment": exact()}, "two": {"experiment": exact(changes={"task.target": "nothing"})}}
    with pytest.raises(umbel.UsageError):
        umbel.study({"parts": parts}, out="study")
    with raises("unknown-row"):
        umbel.study("flamby", rows=["Newton"], out="study")
    assert not Path("study").exists()


@pytest.mark.slow
def test_flamby_reaches_the_published_best_with_the_penalties_that_cross_validation_picks():
    data = Path(os.environ.get("UMBEL_DATA", ROOT.parent / "shared" / "data"), "flamby")
    require(data.is_dir(), "set UMBEL_DATA to a folder with flamby/")
    file = read_toml(study_path("flamby"))
    for part, penalty in (("heart", 1), ("tcga-brca", 10)):
        file["parts"][part]["rows"]["Newton's method"]["tune"] = {"task.penalty": [penalty]}
    lines = umbel.study(file, data=data, rows=["Newton's method", "switzerland alone"], out="flamby")
    for part, column in (("heart", "test_accuracy"), ("tcga-brca", "test_c_index")):
        own, *others = (line for line in lines if line["part"] == part)
        assert own[column] > max(line[column] for line in others if "published" in line["row"]) - 0.01
    assert (lines[1]["runs"], "no fit" in lines[1]["notes"], sum(line["failed"] for line in lines)) == (0, True, 0)
    assert "tcga-brca" in Path("flamby/report.html").read_text()
