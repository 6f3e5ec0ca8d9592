"""The hospital tutorial over three real SuperNodes, from the generated files, with no data at the coordinator."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import tomli_w
from sklearn.metrics import roc_auc_score

import umbel
from tests.support.errors import raises
from tests.support.federation import Federation
from tests.support.plants import SITE_KEYS, files_with_plants, planted_table
from tests.support.provisioned import NAMES, study
from tests.support.runs import cli, wait_for
from tests.support.tables import write_table
from umbel.client.policy.data_terms import deal_path
from umbel.tasks.splits.folds import FoldChoice, Folds

pytestmark = pytest.mark.slow

TABLES = {name: planted_table(name, seed, count=500) for seed, name in enumerate(NAMES)}
STUDY = {"task.provider_column": "patient", "strategy.join_timeout": 120, "train.batch_size": 64}
# One patient at each site has a planted diagnosis, which no site may name.
STUDY |= {"task.by": "disease", "task.accept": ["unseen-category:diagnosis"]}


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    federation = Federation.of_hospitals(tmp_path_factory.mktemp("federation"), NAMES)
    data = tmp_path_factory.mktemp("data")
    for name, rows in TABLES.items():
        own = {"task.path": write_table(data / f"{name}.csv", rows), "policy.unit": "none", "device": "cpu"}
        federation.edit(name, SITE_KEYS | own)
    with federation.children:
        federation.serve()
        federation.start_sites(*NAMES)
        yield federation


def auroc_of_test_rows(federation, run):
    """Return scikit-learn's AUROC of the run's predictions for all the sites' test patients together."""
    tested = []
    for name, rows in TABLES.items():
        folds = Folds(deal_path(federation.folder(name) / "state", None), FoldChoice(seed=0))
        tested.append(rows[folds.tested(rows.patient, 0.3)])
    rows = pd.concat(tested)
    (predictions,) = umbel.predict(run, write_table("tested.csv", rows))
    return roc_auc_score(rows.disease, pd.read_csv(predictions)["probability 1"])


def test_one_approval_carries_the_tutorial_which_equals_its_simulation(federation):
    Path("study.toml").write_text(tomli_w.dumps(study(STUDY)))
    stats = federation.start(
        "stats", "stats", Path("study.toml").resolve(), "--coordinator", federation.coordinator, "--json"
    )
    for name in NAMES:
        wait_for(lambda name=name: list(federation.folder(name).glob("state/approvals/pending/*.json")))
        (request,) = re.findall(r"--approve (\w+)", cli("site", "--pending", federation.folder(name)).stdout)
        umbel.site(federation.folder(name), approve=request)
    assert stats.wait(300) == 0, federation.log("stats").read_text()
    found = json.loads(federation.log("stats").read_text().splitlines()[-1])
    pooled = pd.concat(rows.assign(hospital=name) for name, rows in TABLES.items())
    age = found["columns"]["age"]
    assert (age["mean"], age["std"]) == pytest.approx((pooled.age.mean(), pooled.age.std()))
    assert (found["sites"], "median" in age, found["columns"]["dose"]["mean"]) == ({}, False, None)
    assert found["cohort"]["outcomes"] == pooled.disease.astype(str).value_counts().to_dict()

    real = umbel.submit("study.toml", coordinator=federation.coordinator, out=federation.coordinator / "run").folder
    assert json.loads((real / "cohort.json").read_text())["outcomes"] == found["cohort"]["outcomes"]
    (real / "sites.json").unlink()
    scores = umbel.evaluate(real, coordinator=federation.coordinator)
    assert scores["site_test_auroc"] == pytest.approx(auroc_of_test_rows(federation, real), abs=1e-3)
    umbel.export(real, out=federation.coordinator / "model")
    changes = {"task.path": write_table("pooled.csv", pooled), "task.ignore": ["name"], "simulation.engine": "local"}
    simulated = umbel.simulate(study(STUDY | changes)).metrics[-1]
    # Each has 450 test patients, so a difference has a standard error of about 0.025, and the deal is not seeded.
    assert scores["site_test_auroc"] == pytest.approx(simulated["site_test_auroc"], abs=0.1)


def test_a_mistyped_study_is_refused_and_no_plant_is_in_any_file(federation):
    with raises("run-failed", "task.offer", "'female'", kind=umbel.RunError):
        umbel.stats(study(STUDY | {"task.target": "female"}), coordinator=federation.coordinator)
    own_logs = {federation.log(name): name for name in NAMES}  # a site's own log may quote its own data
    assert set(files_with_plants(federation.root)) <= own_logs.keys()
    for log, name in own_logs.items():
        assert set(re.findall(r"zqx[- ]\w+[- ](\w+)", log.read_text())) <= {name}


def test_a_sites_policy_can_withhold_its_statistics(federation):
    federation.edit("east", {"policy.figures": ["examples"]})
    with raises("run-failed", "east", "policy.figures", kind=umbel.RunError):
        umbel.stats(study(STUDY), coordinator=federation.coordinator)
