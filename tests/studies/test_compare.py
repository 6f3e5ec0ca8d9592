import json
from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.federation import Federation
from tests.support.provisioned import NAMES, patients, table_keys
from tests.support.provisioned import study as hospital_study
from tests.support.runs import blobs, rows
from tests.support.tables import experiment, study, write_table
from umbel.experiment import read_experiment
from umbel.server.folder import RunFolder

HELD_OUT = {"rounds": 2, "clients.count": 2, "clients.holdout": 0.3}


def compare(config, **options):
    """Return the result, and the number of rounds that were trained for it."""
    played = []
    return umbel.compare(config, out="compared", on_round=lambda *_: played.append(1), **options), len(played)


def test_a_comparison_resumes_and_is_made_again_when_its_data_or_settings_change():
    frame = study()
    config = experiment(write_table("study.csv", frame), {"rounds": 2, "evaluate.sites": True})

    def interrupt(*_):
        if Path("compared/alone").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        umbel.compare(config, out="compared", on_round=interrupt)
    found, played = compare(config)
    assert (played, found) == (5 * 2 - 3, umbel.compare(config, out="fresh"))
    assert compare(config) == (found, 0)
    write_table("study.csv", frame[10:])
    assert compare(config)[1] == 5 * 2
    assert compare(config, overrides={"rounds": 1})[1] == 5


def test_a_comparison_with_only_an_experiment_file_goes_on():
    found, _ = compare(blobs(HELD_OUT))
    for record in Path("compared").rglob("*.origin.json"):
        record.unlink()
    asked = read_experiment(blobs(HELD_OUT), {"evaluate.sites": True}).config
    Path("compared/experiment.json").write_text(json.dumps(asked.table()))
    assert compare(blobs(HELD_OUT)) == (found, 0)
    with raises("other-experiment"):
        compare(blobs(HELD_OUT | {"train.lr": 0.2}))


def test_a_site_that_fails_alone_costs_only_its_row():
    found, _ = compare(
        blobs(HELD_OUT | {"clients.count": 3, "clients.partition": "natural", "task.nan_groups": [0, 3, 6]})
    )
    assert [site for site, own in found["alone"].items() if "failed" in own] == ["clinic 0"]
    assert [row["clinic 1"] == "failed" for row in rows("compared/comparison.csv")] == [False, True, False, False]


def test_a_mistake_leaves_no_folder():
    with raises("nothing-held-out", "clients.holdout"):
        umbel.compare(blobs(), out="runs/compared")
    assert not list(Path().iterdir())


def test_simulated_runs_never_stand_for_real_ones_or_the_reverse():
    compare(blobs(HELD_OUT))
    with raises("other-kind-of-sites", "--coordinator"):
        compare(blobs(HELD_OUT), coordinator="coordinator")
    RunFolder(Path("compared/federated")).set_status(sites="real")
    with raises("other-kind-of-sites", "--coordinator"):
        compare(blobs(HELD_OUT))


@pytest.mark.parametrize("function", [umbel.compare, umbel.sweep, umbel.study])
def test_a_run_folder_is_never_taken_for_the_output(function):
    Path("run").mkdir()
    Path("run/config.toml").touch()
    with raises("out-is-taken"):
        function({"experiment": blobs()} if function is umbel.study else blobs(), out="run")


@pytest.mark.slow
def test_real_sites_are_compared_and_nothing_trains_twice(tmp_path):
    names = NAMES[:2]  # three would demand secure aggregation
    federation = Federation.of_hospitals(tmp_path / "federation", names)
    policy = {"policy.unit": "none", "policy.approval": False, "policy.share_own_model": True, "device": "cpu"}
    for seed, name in enumerate(names):
        path = write_table(tmp_path / f"{name}.csv", patients(400, seed))
        federation.edit(name, table_keys() | policy | {"task.path": path})
    config = hospital_study({"rounds": 2, "clients.count": 2, "strategy.join_timeout": 120})
    with federation.children:
        federation.serve()
        federation.start_sites(*names)
        found, played = compare(config, coordinator=federation.coordinator)
        assert (played, "pooled" in found) == (3 * 2, False)
        for results in (found["federated"], *(found["alone"][name] for name in names)):
            assert all(results["sites"][name]["metrics"]["auroc"]["value"] > 0 for name in names)
        assert compare(config, coordinator=federation.coordinator) == (found, 0)
