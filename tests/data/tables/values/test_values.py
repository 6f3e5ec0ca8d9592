"""What a column's cells stand for: numbers, categories, booleans and missing values."""

import re
import tomllib
from pathlib import Path

import pandas as pd
import pytest

import umbel
from tests.support.errors import raises
from tests.support.table_files import read_column, read_text, reader, write_xlsx
from tests.support.tables import study, train, write_table
from umbel.data.tables.frames import find_column

TROPONIN = ["<0.01"] * 30 + ["0.02", "0.35"]


@pytest.mark.parametrize(
    "cells",
    [
        TROPONIN,
        ["<0,01"] * 30 + ["0,02"],
        ["12", "350", ">1000"],
        ["<5"] * 9 + ["6", "7"],
        ["not done"] * 30 + ["120", "135"],
        ["0", "1", "1", "unknown"],
        ["1.5", "2.5", "None"],
        ["45%", "45", "50"],
        [f"{upper}/{upper - 40}" for upper in range(110, 130)],
        ["<1%", "45%", "50%"],
        [f"{weight} kg" for weight in range(60, 72)] + ["154 lb"],
    ],
)
def test_text_among_measurements_stops_in_any_proportion(cells):
    assert read_column(cells)[1] == ["not-a-number"]


@pytest.mark.parametrize(
    "cells",
    [
        ["<18", "18-65", ">65"],
        ["<18", "18", "19-30", ">30"],
        ["1", "2", "1", "3+"],
        ["1", "1", "1", "2a", "2b"],
        ["0", "1", "2", ">2"],
        ["0", "0", "1-5", "6 or more"],
        ["0%", "1-49%", ">=50%"],
        ["5 mg", "10 mg"],
        ["none", "none", "none", "1", "2"],
        ["250", "V45", "E11", "I10", "J45", "K21", "M54"],
    ],
)
def test_honest_categories_are_not_stopped(cells):
    assert read_column(cells) == (cells, [])


def test_the_remedies_can_be_pasted_and_keep_the_numbers():
    content = "x;y\n<0,01;0\n0,25;1\nn.d.;0\n>1000;1\n"
    remedy = read_text(content)[1]["not-a-number"].remedy
    offer = tomllib.loads(re.search(r'"x" = \{ values.*?\} \}', remedy)[0])
    missing = tomllib.loads(re.search(r"missing = \{.*?\}", remedy)[0])["missing"]
    assert read_text(content, offer=offer, missing=missing) == ({"x": [0.005, 0.25, None, 1000]}, {})


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        (["50", "999", "999.0", "-1"], {"missing": {"X": ["999", "-1.0"]}}, [50, None, None, None]),
        (["1,5", "99,9", "99,90"], {"missing": {"x": ["99.9"]}}, [1.5, None, None]),
        (["a", "9", "Unknown"], {"missing": {"x": ["9", "unknown"]}}, ["a", None, None]),
        (["1", "#DIV/0!", "\\N", "#NULL!"], {}, [1, None, None, None]),
        (["+", "-", "NA"], {}, ["+", "-", None]),
        (["2+", "-", "trace"], {}, ["2+", "-", "trace"]),
        (["left", "-", "None"], {}, ["left", None, "None"]),
        (["EU", "NA"], {}, ["EU", "NA"]),
        (["-", "NA", "?"], {"texts": ["x"], "listed": {"x": ["-", "NA"]}}, ["-", "NA", None]),
        (["1", "9"], {"texts": ["x"], "listed": {"x": ["9"]}, "missing": {"x": ["9"]}}, ["1", "9"]),
        (["+", "-"], {"texts": ["x"], "settled": {"x": ["+"]}}, ["+", None]),
        (["TRUE", "true", "False"], {}, ["True", "True", "False"]),
        (["WAHR", "FALSCH", "VRAI"], {}, ["True", "False", "True"]),
        (["richtig", "falsch"], {}, ["richtig", "falsch"]),
        (["True", "FALSCH"], {"listed": {"x": ["FALSE", "TRUE"]}}, ["TRUE", "FALSE"]),
        (["True", "TRUE"], {"settled": {"x": ["TRUE", "True"]}}, ["True", "TRUE"]),
        (["12,3%", "45 %", "0"], {}, [0.123, 0.45, 0]),
        (["$1,234.50", "$20.00"], {"numbers": ["x"]}, [1234.5, 20]),
        (["12,50", "3,25-"], {}, [12.5, -3.25]),
        (["70 kg", "80.5 kg"], {"numbers": ["x"]}, [70, 80.5]),
        (["1 234,5", "\u22122", "+1e+3"], {}, [1234.5, -2, 1000]),
        (["007", "7"], {"provider_column": "x"}, ["007", "7"]),
        (["-", "pos"], {"offer": {"x": {"values": {"-": "neg"}}}}, ["neg", "pos"]),
        (["1", "2.0", "WAHR"], {"offer": {"x": {"values": {"1": "m", "2": "f", "true": "f"}}}}, ["m", "f", "f"]),
        (["32", "212", "0"], {"offer": {"x": {"scale": 5 / 9, "offset": -160 / 9, "missing": [0]}}}, [0, 100, None]),
        (
            ["90", "99", "110", "999"],
            {"offer": {"x": {"scale": 0.5}}, "missing": {"x": ["99", "999"]}},
            [45, 49.5, 55, None],
        ),
    ],
)
def test_cells_mean_what_is_usual_or_declared(cells, keys, expected):
    assert read_column(cells, **keys) == (pytest.approx(expected, abs=1e-12), [])


def test_codes_with_leading_zeros_are_no_measurements():
    assert read_column(["01067", "10115"])[1] == ["leading-zeros"]
    assert read_column(["01067", "10115"], texts=["x"]) == (["01067", "10115"], [])


def test_a_patient_who_is_named_only_in_their_first_row_stops_the_run():
    cells = [cell for patient in range(8) for cell in (f"p{patient}", "", "")]
    assert read_column(cells, provider_column="x")[1] == ["id-on-first-row"]
    assert read_column([f"p{patient}" for patient in range(20)] + ["", ""], provider_column="x")[1] == []


def test_a_file_for_prediction_is_held_to_the_same_findings():
    Path("new.csv").write_text("x,y\n0.2,1\n<0.01,2\n")
    with raises("not-a-number", "row 3"):
        reader(numbers=["x"]).inputs(Path("new.csv"))
    assert reader(numbers=["x"]).inputs(Path("new.csv"), ["not-a-number:x"]).x.isna().tolist() == [False, True]


def test_a_minus_class_and_booleans_of_two_formats_train_as_two_classes():
    frame = study(60).assign(culture=["+", "-", "-"] * 20)
    frame["ill"] = frame.ill.astype(bool)
    Path("sites").mkdir()
    write_xlsx("sites/north.xlsx", [list(frame), *frame[:30].dropna().to_numpy().tolist()])
    write_table("sites/south.csv", frame[30:].replace({"ill": {True: "TRUE", False: "FALSE"}}))
    for target, classes in (("ill", ["False", "True"]), ("culture", ["+", "-"])):
        result = train(
            "sites", {"rounds": 1, "task.target": target, "task.site_column": None, "task.ignore": ["hospital"]}
        )
        written = pd.read_csv(umbel.predict(result, "sites/south.csv")[0])
        assert list(written)[2:] == [f"probability {each}" for each in classes]


def test_a_rows_hash_is_what_earlier_runs_were_split_by():
    Path("a.csv").write_text("age,culture,ward\n50,+,a\n60.5,-,NA\n,+,7.0\n")
    assert reader(texts=["ward"]).table(Path("a.csv")).hashes.tolist() == [
        4118253144259941814,
        5158528396256182414,
        11078948834740221798,
    ]


def test_a_column_is_found_after_its_frame_has_changed():
    frame = pd.DataFrame({"Age": [1]})
    assert find_column(frame, "blood pressure") is None
    frame["Blood-Pressure"] = 2
    assert find_column(frame, "blood pressure").tolist() == [2]
