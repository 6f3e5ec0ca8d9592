import statistics
from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.runs import blobs, rows, simulate, write_experiment
from umbel.common.config.overrides import parse_grid


def test_a_sweep_resumes_skips_and_ends_with_means_and_deviations():
    played, options = [], {"grid": {"train.lr": [0.1, 0.3]}, "seeds": [0, 1], "out": "sweep"}

    def watch(line, _):
        played.append(line["round"])
        if len(played) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        umbel.sweep(blobs(), **options, on_round=watch)
    summary = umbel.sweep(blobs(), **options, on_round=watch)
    assert played == [1, 2, 3] * 4
    losses = [simulate({"train.lr": 0.3, "seed": seed}).metrics[-1]["test_loss"] for seed in (0, 1)]
    wanted = {
        "train.lr": 0.3,
        "runs": 2,
        "test_loss": statistics.mean(losses),
        "test_loss_sd": statistics.stdev(losses),
    }
    assert {key: summary[1][key] for key in wanted} == wanted
    assert {key: float(rows("sweep/summary.csv")[1][key]) for key in wanted} == wanted
    assert "train.lr=0.3" in Path("sweep/report.html").read_text()


def test_a_run_with_other_settings_is_made_again_unless_it_has_no_record():
    umbel.sweep(blobs({"rounds": 1}), out="sweep")
    (row,) = umbel.sweep(blobs({"rounds": 2}), out="sweep")
    assert row["test_loss"] == simulate({"rounds": 2}).metrics[-1]["test_loss"]
    assert len(list(Path("sweep").glob("outdated/*/all/seed=0/model.safetensors"))) == 1
    Path("sweep/all/seed=0.origin.json").unlink()
    assert umbel.sweep(blobs({"rounds": 2}), out="sweep")[0]["seconds"] == row["seconds"]
    with raises("other-experiment", "rounds"):
        umbel.sweep(blobs({"rounds": 3}), out="sweep")


def test_a_failed_run_leaves_the_others_and_gives_status_1(command):
    file = write_experiment({"clients.count": 1})
    status, out, _ = command("sweep", file, "--grid", "task.nan_groups=[0],[]", "--out", "sweep")
    assert (status, "test_accuracy" in out) == (1, True)
    assert [(row["runs"], row["failed"]) for row in rows("sweep/summary.csv")] == [("0", "1"), ("1", "0")]


def test_a_grid_takes_numbers_words_and_lists():
    assert parse_grid(["a=1, 0.5", "b=none,3sfc,", "c=[1,2],[3]"]) == {
        "a": [1, 0.5],
        "b": ["none", "3sfc", None],
        "c": [[1, 2], [3]],
    }


def test_keys_vary_together_and_a_report_takes_the_sweeps_folder():
    grid = parse_grid(['uplink={codec="none"},{codec="topk",fraction=0.5}'])
    plain, sparse = umbel.sweep(blobs({"rounds": 1}), grid=grid, seeds=2, out="sweep")
    assert [(row["uplink.fraction"], row["runs"]) for row in (plain, sparse)] == [("", 2), (0.5, 2)]
    assert sparse["MB_up"] < plain["MB_up"]
    assert "4 runs compared" in umbel.report("sweep").read_text()
    with raises("unknown-key", "uplink.codec=none", "uplink.fraction"):
        umbel.sweep(blobs(), grid={"uplink.codec": ["topk", "none"]}, overrides={"uplink.fraction": 0.5}, out="other")


def test_virtual_time_is_never_mixed_with_wall_time():
    plain, timed = umbel.sweep(blobs(), grid={"speed.step_time": [None, 2.0]}, out="sweep")
    assert ("virtual_seconds" in plain, "seconds" in timed, timed["virtual_seconds"]) == (False, False, 3 * 5 * 2.0)


def test_virtual_time_is_known_as_such_however_close_to_wall_time():
    (row,) = umbel.sweep(blobs({"rounds": 1}), grid={"speed.step_time": [0.001]}, out="sweep")
    assert row["virtual_seconds"] == pytest.approx(5 * 0.001)
