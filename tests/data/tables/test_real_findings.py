"""Real tables raise the stops that are true of them, and no other."""

import numpy as np
import pytest
from lifelines import datasets as survival_tables
from sklearn import datasets as learning_tables

from tests.support.data import real_table
from tests.support.tables import write_table
from umbel.experiment import read_experiment
from umbel.tasks.context import build_task
from umbel.tasks.tables.survey import simulated_survey

pytestmark = pytest.mark.slow


def stops(path, **keys):
    config = read_experiment({"task": {"name": "tabular", "path": path, **keys}}, None).config
    return {each.key for each in simulated_survey(config, build_task(config), True).findings if each.stops}


def survival(time, event, **keys):
    return {"kind": "survival", "time": time, "event": event, **keys}


HEART = {"target": "disease", "site_column": "hospital"}


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("heart.csv", HEART, {"likely-missing-code:chol"}),
        ("heart.csv", HEART | {"missing": {"chol": [0]}}, set()),
        ("lung.csv", survival("time", "status", site_column="inst"), set()),
        ("flamby/heart.csv", HEART, {"likely-missing-code:chol"}),
        ("flamby/tcga-brca.csv", survival("T", "E", site_column="region"), set()),
        ("trials/gusto.csv.gz", {"target": "day30", "site_column": "regl"}, set()),
        ("trials/indomethacin.csv", {"target": "outcome", "site_column": "site"}, {"id-as-input:id"}),
        ("trials/gbsg.csv", survival("rfstime", "status"), {"id-as-input:pid"}),
    ],
)
def test_the_trials(name, keys, expected):
    assert stops(real_table(name), **keys) == expected


@pytest.mark.parametrize(
    ("name", "time", "event", "expected"),
    [
        ("rossi", "week", "arrest", set()),
        ("waltons", "T", "E", set()),
        ("gbsg2", "time", "cens", set()),
        ("kidney_transplant", "time", "death", set()),
        ("larynx", "time", "death", set()),
        ("leukemia", "t", "status", set()),
        ("recur", "TIME1", "CENSOR", {"id-as-input:ID"}),
        ("stanford_heart_transplants", "stop", "event", {"id-as-input:id"}),
    ],
)
def test_the_tables_of_lifelines(name, time, event, expected):
    path = write_table("table.csv", getattr(survival_tables, f"load_{name}")())
    assert stops(path, **survival(time, event)) == expected


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes"])
def test_the_tables_of_scikit_learn_at_four_sites(name):
    frame = getattr(learning_tables, f"load_{name}")(as_frame=True).frame
    path = write_table("table.csv", frame.assign(site=np.arange(len(frame)) % 4))
    kind = "regression" if name == "diabetes" else "classification"
    assert stops(path, target="target", kind=kind, site_column="site") == set()
