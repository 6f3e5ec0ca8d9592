"""`umbel stats` against pandas on the pooled table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import umbel
from tests.support.errors import raises
from tests.support.tables import experiment, study, write_table
from umbel.data.tables import totals
from umbel.data.tables.cells import Cells
from umbel.data.tables.summary import merged, summarise

QUANTILES = {"min": 0, "p25": 0.25, "median": 0.5, "p95": 0.95, "max": 1}


def assert_describes(columns, frame):
    for name in ("age", "marker"):
        expected = {"count": frame[name].count(), "mean": frame[name].mean(), "std": frame[name].std()}
        expected |= {"missing_share": frame[name].isna().mean()}
        expected |= {key: frame[name].quantile(share) for key, share in QUANTILES.items()}
        assert {key: columns[name][key] for key in expected} == pytest.approx(expected, rel=1e-12)
        assert columns[name]["histogram"]["counts"] == np.histogram(frame[name].dropna(), 20)[0].tolist()
    assert columns["smoker"]["categories"] == frame["smoker"].value_counts().to_dict()


def test_they_equal_those_of_pandas_overall_and_at_each_site():
    frame = study()
    found = umbel.stats(experiment(write_table("study.csv", frame)))
    assert_describes(found["columns"], frame)
    for site, rows in frame.groupby("hospital"):
        assert_describes(found["sites"][site]["columns"], rows)
    assert found["disagreements"] == []


def test_each_kind_of_disagreement_is_found_at_its_site(command):
    sites = {
        site: rows.drop(columns="hospital")
        for site, rows in study().assign(dose=lambda f: f.age % 7).groupby("hospital")
    }
    sites["east"] = sites["east"].drop(columns="age").assign(dose=3)
    sites["north"] = sites["north"].replace({"smoker": {"never": "Never"}})
    sites["south"] = sites["south"].assign(marker=lambda rows: rows.marker * 18)
    Path("sites").mkdir()
    for site, rows in sites.items():
        write_table(f"sites/{site}.csv", rows)
    status, out, _ = command("stats", "heart", "--set", "task.path=sites", "--set", "task.target=ill", "--json")
    found = {(each["column"], each["kind"], *each["sites"]) for each in json.loads(out)["disagreements"]}
    assert status == 0
    assert {(column, site) for column, _, site in found} == {
        ("age", "east"),
        ("dose", "east"),
        ("smoker", "north"),
        ("marker", "south"),
    }
    assert {("dose", "no variance", "east"), ("smoker", "spelling", "north"), ("marker", "unit", "south")} < found


@given(st.lists(st.integers(0, 30), max_size=80), st.integers(1, 9), st.sampled_from([None, 4]))
def test_no_cell_is_under_the_least_size_and_none_is_lost(numbers, least, most):
    cells = Cells.of(np.array(numbers), least=least, most=most)
    assert all(count >= least for count in cells.counts)
    if len(numbers) >= least:
        assert (cells.total, np.dot(cells.values, cells.counts)) == pytest.approx((len(numbers), sum(numbers)))


def test_a_rare_category_and_an_identifier_are_not_told():
    frame = pd.DataFrame({"job": ["clerk"] * 298 + ["bishop"] * 2, "name": [f"person {n}" for n in range(300)]})
    told = "".join(each.model_dump_json() for each in summarise(frame, least=5))
    assert ("clerk" in told, "bishop" in told, "person" in told) == (True, False, False)


def test_totals_modulo_two_to_the_64_give_the_pooled_statistics():
    frame = study().assign(marker=lambda rows: rows.marker * -1e6).drop(columns="ill")
    sites = [summarise(rows.drop(columns="hospital")) for _, rows in frame.groupby("hospital")]
    outlines = totals.outline(merged(sites))
    total = sum(totals.pack(columns, outlines).astype(np.uint64) for columns in sites)
    found = {each.name: each for each in totals.unpack(total.astype(np.int64), outlines)}
    assert (found["marker"].mean, found["marker"].std) == pytest.approx((frame.marker.mean(), frame.marker.std()))
    assert found["smoker"].categories == frame.smoker.value_counts().to_dict()


def test_a_private_run_tells_no_statistics():
    private = {"privacy.unit": "client", "privacy.clip": 1, "privacy.epsilon": 1, "clients.count": 3}
    with raises("statistics-under-privacy"):
        umbel.stats(experiment(write_table("study.csv", study()), private))
