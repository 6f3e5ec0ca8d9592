"""A study on three real sites, each with a table of its own and none at the coordinator."""

import json

import pytest
import torch

import umbel
from tests.support.federation import Federation
from tests.support.runs import weights
from tests.support.tables import experiment, study, train, write_table

pytestmark = pytest.mark.slow

FRAME = study().assign(marker=lambda rows: -rows.marker)
FRAME.loc[0, "smoker"] = None
NAMES = sorted(set(FRAME.hospital))
RUN = {"clients.count": 3, "rounds": 2, "evaluate.sites": True, "task.test_share": 0.4}


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    federation = Federation(tmp_path_factory.mktemp("federation"), NAMES)
    for name, rows in FRAME.groupby("hospital"):
        write_table(federation.folder(name) / "own.csv", rows.drop(columns="hospital"))
        federation.edit(name, {"pooled": False, "task.path": "own.csv", "allow.tasks": ["tabular"]})
    with federation.children:
        federation.serve()
        federation.start_sites(*NAMES)
        yield federation


def without_data(changes):
    return experiment("", RUN | {"task.path": None, "evaluate.central": False} | changes)


def test_it_equals_its_simulation_and_is_scored_again_without_training(federation):
    real = umbel.submit(without_data({}), coordinator=federation.coordinator).folder
    simulated = train(write_table("pooled.csv", FRAME), RUN)
    torch.testing.assert_close(weights(real), weights(simulated.folder), atol=1e-5, rtol=0)
    (real / "sites.json").unlink()
    found = umbel.evaluate(real, coordinator=federation.coordinator)
    assert found["site_test_auroc"] == pytest.approx(simulated.metrics[-1]["test_auroc"], abs=0.02)
    assert [site["n"] for site in json.loads((real / "sites.json").read_text())["sites"].values()] == [32] * 3


def test_a_secure_sum_of_statistics_shows_only_totals(federation):
    found = umbel.stats(without_data({"secure_aggregation.enabled": True}), coordinator=federation.coordinator)
    marker = found["columns"]["marker"]
    assert (marker["mean"], marker["std"]) == pytest.approx((FRAME.marker.mean(), FRAME.marker.std()))
    assert (found["sites"], "median" in marker) == ({}, False)


def test_a_sites_policy_can_withhold_its_statistics(federation):
    federation.edit("east", {"policy.figures": ["examples"]})
    with pytest.raises(umbel.RunError, match=r"east gave no statistics: policy\.figures"):
        umbel.stats(without_data({}), coordinator=federation.coordinator)
