"""Real trials with default settings, against the figures of statsmodels and R on the pooled rows."""

import pandas as pd
import pytest

import umbel
from tests.support.data import real_table
from tests.support.provisioned import CHOSEN, provision
from tests.support.regression import fit_of

pytestmark = pytest.mark.slow

GUSTO = {
    "target": "day30",
    "features": ["tx", "age", "Killip", "sysbp", "pulse", "pmi", "ant", "sex"],
    "categories": {"sex": ["male", "female"]},
}
GUSTO_TERMS = {
    ("(intercept)", ""): (-7.488265, 0.193991),
    ("tx", "tPA"): (-0.210353, 0.052741),
    ("tx", "SK+tPA"): (-0.073316, 0.051168),
    ("age", ""): (0.076458, 0.002176),
    ("Killip", "II"): (0.613925, 0.050950),
    ("Killip", "III"): (1.303235, 0.104172),
    ("Killip", "IV"): (2.250296, 0.134346),
    ("sysbp", ""): (-0.017356, 0.000910),
    ("pulse", ""): (0.018978, 0.001075),
    ("pmi", "yes"): (0.494015, 0.048659),
    ("ant", ""): (0.509346, 0.042981),
    ("sex", "female"): (0.345920, 0.044566),
}
TRIALS = {
    "trials/gusto.csv.gz": (GUSTO | {"site_column": "regl"}, GUSTO_TERMS),
    "trials/indomethacin.csv": (
        {"target": "outcome", "features": ["rx"], "site_column": "site"},
        {("rx", "1_indomethacin"): (-0.70513, 0.252825)},
    ),
    "lung.csv": (
        {"kind": "survival", "time": "time", "event": "status", "site_column": "inst", "incomplete": "drop"}
        | {"features": ["age", "sex", "ph.ecog"]},
        {("age", ""): (0.009561, 0.010292), ("sex", ""): (-0.547357, 0.181845), ("ph.ecog", ""): (0.597253, 0.137823)},
    ),
}


def assert_terms(folder, expected):
    fit = fit_of(folder)
    found = {(each.column, each.category): (each.coefficient, each.standard_error) for each in fit.estimates.terms}
    for term, figures in expected.items():
        assert found[term] == pytest.approx(figures, abs=1e-6), term
    assert fit.rounds <= 12


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", TRIALS)
def test_a_trial_gives_the_reference_coefficients_and_errors(name, masked):
    keys, expected = TRIALS[name]
    task = {"name": "tabular", "path": real_table(name), "test_share": 0, **keys}
    assert_terms(umbel.simulate({"task": task, "secure_aggregation": {"enabled": masked}}).folder, expected)


def test_gusto_gives_the_same_at_three_real_sites_under_masks():
    frame = pd.read_csv(real_table("trials/gusto.csv.gz"))
    columns = [*GUSTO["features"], "day30"]
    tables = {name: frame[frame.regl % 3 == rest] for rest, name in enumerate(["east", "north", "south"])}
    hospitals = provision(tables, CHOSEN | {"task.offer": {name: {} for name in columns}})
    run = hospitals.submit({"task": {"name": "tabular", "test_share": 0, **GUSTO}, "clients": {"count": 3}})
    assert run.config().secure_aggregation.enabled
    assert_terms(run.path, GUSTO_TERMS)
