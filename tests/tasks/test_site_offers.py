"""A simulation on a folder of sites' files: a finding's lines, once pasted, give the rows of the clean table."""

import shlex
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import umbel
from tests.support.errors import raises
from tests.support.findings import cohort
from tests.support.tables import experiment
from umbel.common.findings import Unsettled
from umbel.experiment import load_experiment, make_plan
from umbel.tasks.context import build_task

TABLE = cohort(sites=["a", "b", "St. Mary"]).assign(
    temp=np.random.default_rng(1).normal(37, 0.6, 360).round(1),
    diabetes=np.random.default_rng(2).integers(0, 2, 360),
)
QUIRKS = {
    "unit": lambda own: own.assign(creatinine=own.creatinine * 88.4),
    "offset": lambda own: own.assign(temp=own.temp * 1.8 + 32),
    "name": lambda own: own.rename(columns={"smoker": "raucher"}),
    "spelling": lambda own: own.assign(smoker=own.smoker.str.upper().mask(own.index < 90, own.smoker)),
    "codes": lambda own: own.assign(diabetes=2 - own.diabetes),
    "rare unit": lambda own: own.assign(age=own.age * 12),
}


def folder(quirk, table=TABLE, **keys):
    Path("sites").mkdir(exist_ok=True)
    for site, own in table.groupby("site"):
        (quirk(own) if site == "St. Mary" else own).drop(columns="site").to_csv(f"sites/{site}.csv", index=False)
    keys = {"target": "died", "test_share": 0} | keys
    return experiment(Path("sites").absolute(), {f"task.{key}": value for key, value in keys.items()})


def advice(config):
    with pytest.raises(Unsettled) as caught:
        load_experiment(config)
    assert "ignore = " not in str(caught.value)
    return "\n".join(line.strip() for line in str(caught.value).splitlines() if line.startswith("    site_offers"))


def assert_clean(config, table=TABLE):
    data = build_task(load_experiment(config).config).all_rows()
    for site, clean in table.groupby("site"):
        read = data.examples[data.sites == site].reset_index(drop=True).astype({"died": int})
        clean = clean.drop(columns="site").reset_index(drop=True)
        pd.testing.assert_frame_equal(read, clean, check_dtype=False, check_like=True, rtol=1e-4)


@pytest.mark.parametrize("name", ["unit", "offset", "name", "spelling"])
def test_the_pasted_lines_give_the_clean_table(name):
    assert_clean(folder(QUIRKS[name], **tomllib.loads(advice(folder(QUIRKS[name])))))


def test_of_two_equal_sites_only_one_is_converted():
    two = TABLE[TABLE.site != "a"]
    assert len(advice(folder(QUIRKS["unit"], two)).splitlines()) == 1


@pytest.mark.parametrize(
    ("name", "blanks"), [("codes", [("VALUE", '"1"'), ("VALUE", '"0"')]), ("rare unit", [("FACTOR", str(1 / 12))])]
)
def test_what_the_data_cannot_tell_must_be_filled_in(name, blanks):
    lines = advice(folder(QUIRKS[name]))
    with pytest.raises(tomllib.TOMLDecodeError):
        tomllib.loads(lines)
    for blank, value in blanks:
        lines = lines.replace(blank, value, 1)
    assert_clean(folder(QUIRKS[name], **tomllib.loads(lines)))


def test_a_site_may_rename_the_outcome_and_a_feature():
    own = {"St. Mary": {"died": {"column": "tot"}, "age": {"column": "alter"}}}
    renamed = {"died": "tot", "age": "alter"}
    config = folder(lambda each: each.rename(columns=renamed), features=["age"], site_offers=own)
    assert_clean(config, TABLE[["site", "age", "died"]])


def test_a_sites_entry_changes_the_shared_offer():
    own = {"St. Mary": {"creatinine": {"scale": 1 / 88.4}}}
    offer = {"crea": {"column": "creatinine"}, "died": {}}
    with raises("invalid-setting", "creatinine"):
        load_experiment(folder(QUIRKS["unit"], offer=offer, site_offers=own))
    config = folder(QUIRKS["unit"], offer=offer, site_offers={"St. Mary": {"crea": {"scale": 1 / 88.4}}})
    assert_clean(config, TABLE[["site", "creatinine", "died"]].rename(columns={"creatinine": "crea"}))


def test_a_misspelt_site_or_column_is_refused():
    with raises("unknown-site", "'Mary'"):
        load_experiment(folder(QUIRKS["unit"], site_offers={"Mary": {"creatinine": {"scale": 2}}}))
    with pytest.raises(umbel.UsageError, match="kreatinin"):
        load_experiment(folder(QUIRKS["unit"], site_offers={"a": {"kreatinin": {"scale": 2}}}))


def test_predictions_convert_the_sites_file_and_no_plan_has_the_key():
    config = folder(QUIRKS["codes"], site_offers={"St. Mary": {"diabetes": {"values": {"2": "0"}}}})
    resolved = load_experiment(config).config
    assert "site_offers" not in make_plan(resolved, "0" * 16).model_dump_json()
    read = build_task(resolved).rows_to_predict(Path("sites/St. Mary.csv"))
    assert read.diabetes.tolist() == TABLE.diabetes[TABLE.site == "St. Mary"].tolist()


def test_a_later_export_is_converted_by_the_option_that_its_finding_shows():
    config = folder(lambda own: own)
    QUIRKS["unit"](TABLE).to_csv("later.csv", index=False)
    with pytest.raises(Unsettled) as caught:
        build_task(load_experiment(config).config).rows_to_predict(Path("later.csv"))
    setting = shlex.split(caught.value.findings[0].lines[0].replace("FACTOR", str(1 / 88.4)))[1]
    task = build_task(load_experiment(config).config)
    task = type(task).model_validate(task.model_dump() | tomllib.loads(setting)["task"])
    assert task.rows_to_predict(Path("later.csv")).creatinine.tolist() == pytest.approx(TABLE.creatinine.tolist())
