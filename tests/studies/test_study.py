import json
import statistics
from pathlib import Path

import pytest
import tomli_w

import umbel
from tests.support.errors import logged, raises
from tests.support.hospitals import write_patients
from tests.support.runs import blobs, cli, lines, rows, simulate
from tests.support.tasks import Blobs
from umbel.studies.file import read_study
from umbel.studies.fingerprints import own_code
from umbel.studies.plan import plan_lines
from umbel.studies.table.digits import rounded

VALIDATED = {"evaluate.validation": 0.1, "clients.stratify": True}
NOISY = {"rounds": 5, "train.lr": 3.0, "clients.partition": "dirichlet", "clients.alpha": 0.1}
TASK = """
import torch, umbel
from helper import VALUE
class Mine(umbel.Task):
    def build_model(self):
        return torch.nn.Linear(4, 1)
    def load(self, split):
        return umbel.Data(torch.ones(20, 4))
    def loss(self, model, batch):
        return model(batch).sum() * 0 + VALUE
"""


def study(changes=None, out="study", **keys):
    return umbel.study({"experiment": blobs(changes), **keys}, out=out, workers=1)


def test_the_round_and_the_rate_are_picked_on_validation_and_the_test_metric_is_reported():
    rates = [0.01, 1.0, 3.0]
    (line,) = study(NOISY, seeds=2, tune={"train": {"lr": rates}}, table={"metric": "loss"})
    picks = {}
    for rate in rates:
        runs = [simulate(NOISY | {"train.lr": rate, "seed": n, **VALIDATED}).metrics for n in (0, 1)]
        picks[rate] = [min(run, key=lambda each: each["val_loss"]) for run in runs]
    rate = min(rates, key=lambda each: statistics.mean(pick["val_loss"] for pick in picks[each]))
    tests = [pick["test_loss"] for pick in picks[rate]]
    assert (line["train.lr"], line["round"]) == (rate, statistics.mean(pick["round"] for pick in picks[rate]))
    assert (line["test_loss"], line["test_loss_sd"]) == (statistics.mean(tests), statistics.stdev(tests))
    reported = [run for run in rows("study/runs.csv") if run["reported"] == "True"]
    assert [float(run["test"]) for run in reported] == tests
    assert all(run["id"] in Path("study", run["folder"], "run.json").read_text() for run in reported)
    assert float(rows("study/table.csv")[0]["test_loss"]) == line["test_loss"]


def test_validation_decides_even_where_the_test_split_disagrees():
    study({"rounds": 2})
    path = Path("study/all/all/seed=0/metrics.jsonl")
    first, second = lines(path)
    forged = [first | {"val_accuracy": 0.9, "test_accuracy": 0.1}, second | {"val_accuracy": 0.8, "test_accuracy": 1}]
    path.write_text("".join(json.dumps(line) + "\n" for line in forged))
    assert study({"rounds": 2}, table={"metric": "accuracy"})[0]["test_accuracy"] == 0.1


def test_a_misspelt_metric_is_told_before_the_second_run_and_costs_no_run(caplog):
    told = []

    def run(metric):
        file = {"experiment": blobs({"rounds": 1}), "seeds": 2, "table": {"metric": metric}}
        return umbel.study(file, out="study", on_round=lambda *_: told.append(len(logged(caplog, "missing-metric"))))

    assert run("acuracy")[0]["runs"] == 0
    assert run("accuracy")[0]["runs"] == 2
    assert told == [0, 1]


def test_rows_cross_the_grid_and_costs_to_a_target_are_columns():
    named = {"Fed_Avg & co": {}, "Top-k": {"uplink": {"codec": "topk", "fraction": 0.1}}, "Still": {"train.lr": 0}}
    found = study(rows=named, grid={"clients.count": [2, 3]}, table={"metric": "accuracy", "target": 0.8})
    assert [(line["row"], line["clients.count"]) for line in found] == [(n, c) for c in (2, 3) for n in named]
    metrics = simulate({"clients.count": 2, **VALIDATED}).metrics
    reached = next(line["round"] for line in metrics if line["test_accuracy"] >= 0.8)
    sent = sum(line["bytes_up"] + line["bytes_down"] for line in metrics[:reached])
    assert (found[0]["rounds_to_target"], found[0]["MB_to_target"]) == (reached, sent / 1e6)
    assert ("rounds_to_target" in found[2], "never reached 0.8" in found[2]["notes"]) == (False, True)
    assert r"Fed\_Avg \& co & 2 &" in Path("study/table.tex").read_text()
    assert "| Fed_Avg &amp; co | 2 |" in Path("study/table.md").read_text()
    assert Path("study/rounds.pdf").read_bytes().startswith(b"%PDF")
    assert "<svg" in Path("study/traffic.svg").read_text()


def test_what_went_wrong_shows_in_the_row_of_every_format(command):
    named = {"sound": {}, "broken": {"task.nan_groups": [0]}, "mixed": {"tune": {"task.nan_groups": [[0], []]}}}
    Path("s.toml").write_text(tomli_w.dumps({"experiment": blobs({"clients.count": 1}), "rows": named}))
    status, out, _ = command("study", "s.toml", "--out", "study", "--workers", "1")
    sound, broken, mixed = rows("study/table.csv")
    assert (status, sound["notes"], broken["runs"], broken["failed"], mixed["runs"]) == (1, "", "0", "1", "1")
    assert mixed["notes"].startswith("with task.nan_groups=[0], 1 of 1 run(s): failed")
    for text in (out, *(Path("study", name).read_text() for name in ("table.md", "table.tex", "report.html"))):
        assert "(1) 1 of 1 run(s): failed" in text


def test_a_study_resumes_and_makes_again_only_what_has_changed():
    played = []

    def watch(line, _):
        played.append(line["round"])
        if len(played) == 2:
            raise KeyboardInterrupt

    file = {"experiment": blobs(), "rows": {"a": {}, "b": {"train.lr": 0.2}}}
    with pytest.raises(KeyboardInterrupt):
        umbel.study(file, out="study", on_round=watch)
    umbel.study(file, out="study", on_round=watch)
    file["rows"]["b"]["train.lr"] = 0.3
    umbel.study(file, out="study", on_round=watch)
    assert played == [1, 2, 3] * 3
    assert [path.parts[-4] for path in Path("study").glob("outdated/*/*/*/seed=0/run.json")] == ["b"]


def test_runs_of_other_data_are_never_averaged(caplog):
    for split in ("train", "test"):
        write_patients(split, {split: 12})
        Path("data").mkdir(exist_ok=True)
        Path(split, "train").rename(f"data/{split}")
    file = {"experiment": {"rounds": 1, "task": {"name": "image", "dataset": "folder", "path": "data"}}}
    umbel.study(file, out="study", workers=1)
    next(Path("data/train").rglob("*.png")).unlink()
    umbel.study(file, out="study", workers=1, seeds=2)
    assert "task.path" in logged(caplog, "runs-outdated")[0]
    assert len({run["data"] for run in rows("study/runs.csv")}) == 1


def test_a_class_from_a_notebook_is_known_by_its_code():
    namespace = {"__name__": "notebook"}
    for value, seeds in ((100, 1), (2, 2)):
        exec(TASK.replace("from helper import VALUE", f"VALUE = {value}"), namespace)
        (row,) = umbel.sweep({"rounds": 1, "task": {"name": namespace["Mine"]}}, seeds=seeds, out="sweep")
        assert row["test_loss"] == value


class WithoutSums(Blobs):
    def evaluate(self, model, batches):
        return dict(super().evaluate(model, batches))


def test_a_metric_without_sums_is_reported_as_the_sites_mean(caplog):
    changes = {"task.name": f"{__name__}:WithoutSums", "clients.holdout": 0.4, "evaluate.central": False}
    (line,) = study(changes, table={"metric": "loss"})
    best = min(
        simulate(changes | {"evaluate.sites": True, "clients.stratify": True}).metrics,
        key=lambda each: each["site_val_mean_loss"],
    )
    assert (line["site_test_mean_loss"], line["round"]) == (best["site_test_mean_loss"], best["round"])
    assert not logged(caplog, "missing-metric")


def test_a_sweeps_page_and_its_file_count_the_same_runs():
    umbel.sweep(blobs({"clients.count": 1}), grid={"task.nan_groups": [[0], []]}, out="sweep")
    page = Path("sweep/report.html").read_text().split("</table>")[0]
    counts = sorted(row.split("<td>")[2].removesuffix("</td>") for row in page.split("<tr>")[2:])
    assert (counts, "failed" in page) == (sorted(row["runs"] for row in rows("sweep/summary.csv")), True)


@pytest.mark.parametrize(
    ("keys", "code", "names"),
    [
        ({"rows": {"a": {"train.rl": 1}}}, "unknown-key", ["a/all", "train.rl"]),
        ({"rows": {"a": {"algorithm.name": "fedprocks"}}}, "unknown-plugin", ["fedprox"]),
        ({"tabel": {}}, "unknown-key", ["tabel"]),
    ],
)
def test_a_mistake_shows_before_any_run(keys, code, names):
    with raises(code, *names):
        study(**keys)
    assert not Path("study").exists()


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"grid": {"train.lr": 0.1}}, "not-a-list"),
        ({"grid": {"seed": [1, 2]}}, "seed-as-setting"),
        ({"grid": {"train.lr": [1, 2]}, "rows": {"a": {"train.lr": 3}}}, "key-set-twice"),
        ({"rows": {"a": {}, "A": {}}}, "row-names-clash"),
        ({"seeds": 10**9}, "run-count"),
    ],
)
def test_a_mistake_in_the_study_file_shows_before_any_run(keys, code):
    with raises(code):
        study(**keys)
    assert not Path("study").exists()


@pytest.mark.parametrize(
    ("column", "texts"),
    [
        ([(0.881234, 0.01234), (0.7, 0.03), (None, None)], ["0.881 ± 0.012", "0.700 ± 0.030", ""]),
        ([(0.3512, 0.011), (2e30, 1e30)], ["0.351 ± 0.011", "2.00e+30 ± 1.00e+30"]),
        ([(0.00042, None), (2.3, None), (2.4, None)], ["0.00042", "2.30", "2.40"]),
        ([(0.0, 0.0), (-0.25, 0.1)], ["0.00 ± 0.00", "-0.25 ± 0.10"]),
    ],
)
def test_metrics_have_the_digits_that_their_spread_bears(column, texts):
    assert rounded(column) == texts


def test_the_shipped_study_has_the_papers_settings():
    found = plan_lines(*read_study("niid-bench"), Path("out"), {}, ())
    fedavg, fedprox = (line.candidates[0].jobs[0].asked for line in found)
    train = fedavg.train
    assert (fedavg.rounds, train.epochs, train.batch_size, train.lr, train.momentum) == (50, 10, 64, 0.01, 0.9)
    assert (fedavg.clients.count, fedavg.clients.alpha, fedavg.evaluate.validation) == (10, 0.5, 0)
    assert fedprox.algorithm.name == "fedprox"


def test_patience_and_a_callback_end_a_run_as_finished():
    changes = NOISY | {"rounds": 30, "evaluate.validation": 0.2, "evaluate.best": "val_loss"}
    losses = [line["val_loss"] for line in simulate(changes).metrics]
    due = next(count for count in range(3, 30) if losses.index(min(losses[:count])) == count - 3)
    result = simulate(changes | {"evaluate.patience": 2})
    assert (len(result.metrics), "has not improved" in result.stopped) == (due, True)
    assert len(umbel.resume(result).metrics) == due
    assert len(umbel.resume(result, overrides={"evaluate.patience": None}).metrics) == 30

    def stop(line, _):
        if line["round"] == 2:
            raise umbel.StopEarly("good enough")

    called = umbel.simulate(blobs(), on_round=stop)
    status = json.loads((called.folder / "run.json").read_text())
    assert (status["state"], status["message"]) == ("finished", "Ended early, after round 2: good enough.")
    with raises("invalid-setting", "evaluate.patience", "evaluate.validation"):
        simulate({"evaluate.patience": 2})


@pytest.mark.slow
def test_runs_side_by_side_and_on_ray_give_the_table_of_runs_in_turn():
    file = {"experiment": blobs(), "seeds": 2}
    (expected,) = umbel.study(file, out="here", workers=1)
    assert umbel.study(file, out="beside", workers=2) == [expected]
    assert umbel.study(file, out="ray", ray="local") == [expected]
    assert "Round 1: joined" in Path("beside/all/all/seed=1.log").read_text()


@pytest.mark.slow
def test_an_edit_of_a_helper_module_is_noticed_and_a_crash_costs_only_its_run():
    Path("mine.py").write_text(TASK + "    def score(self, model, batch):\n        return {'loss': 1 / VALUE}\n")
    Path("s.toml").write_text('[experiment]\nrounds = 1\ntask.name = "mine:Mine"\n')
    for value, seeds in ((100, 1), (2, 2)):
        Path("helper.py").write_text(f"VALUE = {value}\n")
        done = cli("study", "s.toml", "--out", "study", "--seeds", seeds)
        assert float(rows("study/table.csv")[0]["test_loss"]) == 1 / value
    assert "the code of helper" in done.stderr
    Path("helper.py").write_text("import os, sys\nVALUE = 1\nif 'worker' in sys.argv[0]: os.abort()\n")
    assert cli("study", "s.toml", "--out", "study", "--seeds", 2, "--workers", 2).returncode == 1
    assert "2 of 2 run(s): failed: its process ended with status -6" in rows("study/table.csv")[0]["notes"]


def test_a_rows_code_is_only_what_its_own_modules_import():
    Path("parts").mkdir()
    Path("parts/late.py").write_text("")
    Path("lazy_task.py").write_text(TASK.replace("from helper import VALUE", "def f():\n    from parts import late"))
    Path("other_rule.py").write_text("import umbel\nclass Rule(umbel.Algorithm): pass\n")
    named = {"a": {}, "b": {"algorithm.name": "other_rule:Rule"}}
    found = plan_lines(*read_study({"experiment": {"task": {"name": "lazy_task:Mine"}}, "rows": named}), Path(), {}, ())
    first, second = (set(own_code(line.candidates[0].jobs[0].asked)) for line in found)
    assert (first, second - first) == ({"lazy_task", "parts.late"}, {"other_rule"})


def test_a_package_from_another_environment_is_not_the_users_code(monkeypatch):
    elsewhere = Path("cluster/lib/site-packages").resolve()
    elsewhere.mkdir(parents=True)
    (elsewhere / "from_the_cluster.py").write_text("VALUE = 1\n")
    monkeypatch.syspath_prepend(elsewhere)
    Path("cluster_task.py").write_text(TASK.replace("from helper", "from from_the_cluster"))
    experiment = {"task": {"name": "cluster_task:Mine"}}
    (line,) = plan_lines(*read_study({"experiment": experiment, "rows": {"a": {}}}), Path(), {}, ())
    assert set(own_code(line.candidates[0].jobs[0].asked)) == {"cluster_task"}
