"""Workbooks, Parquet, and the files of SPSS, Stata and SAS."""

import datetime
import decimal
import random
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from tests.support.errors import raises
from tests.support.table_files import read, write_xls, write_xlsx
from umbel import UsageError

ROWS = [["age", "y"], [50, 0], [60, 1]]
COLUMNS = {"age": [50, 60], "y": [0, 1]}
WORKBOOKS = [("book.xlsx", write_xlsx), ("book.xls", write_xls)]
WRITERS = {
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "xls": lambda frame, path: write_xls(path, [list(frame), *frame.to_numpy().tolist()]),
    "parquet": pd.DataFrame.to_parquet,
    "csv.gz": pd.DataFrame.to_csv,
    "sav": pyreadstat.write_sav,
    "dta": pyreadstat.write_dta,
    "xpt": pyreadstat.write_xport,
    "por": pyreadstat.write_por,
}


@pytest.mark.parametrize(("name", "write"), WORKBOOKS)
def test_a_merged_cell_counts_in_each_of_its_rows(name, write):
    write(name, [["patient", "hb"], [7, 12], [None, 13], [8, 11], [None, 10]], ["A2:A3", "A4:A5"])
    assert read(name, provider_column="patient")[0]["patient"] == ["7", "7", "8", "8"]


@pytest.mark.parametrize(("name", "write"), WORKBOOKS)
@pytest.mark.parametrize("wanted", [[], ["died"]])
def test_a_merged_header_of_two_rows_below_a_merged_title(name, write, wanted):
    rows = [
        ["Study 7"],
        ["age", "pressure", None, "died"],
        [None, "upper", "lower"],
        [50, 120, 80, 0],
        [60, 130, 85, 1],
    ]
    write(name, [*rows, ["Doses are per day"]], ["A1:D1", "A2:A3", "B2:C2", "D2:D3", "A6:D6"])
    assert read(name, wanted=wanted)[0] == {
        "age": [50, 60],
        "pressure upper": [120, 130],
        "pressure lower": [80, 85],
        "died": [0, 1],
    }


def test_a_heading_across_the_table_is_in_no_column_of_numbers():
    write_xlsx("a.xlsx", [["site", "age", "y"], ["a", 50, 0], ["Second ward"], ["b", 60, 1]], ["A3:C3"])
    assert read("a.xlsx", skipped=["site"]) == ({"age": [50, None, 60], "y": [0, None, 1]}, {})


def test_the_sheet_is_the_visible_one_with_the_columns_or_the_named_one():
    other = [["age", "y"], [1, 0]]
    assert read(write_xlsx("a.xlsx", ROWS, hidden=other, notes=[["Read me"]], blank=[]), wanted=["y"])[0] == COLUMNS
    write_xlsx("b.xlsx", other, June=ROWS)
    with raises("several-sheets", "task.sheet", "June"):
        read("b.xlsx", wanted=["y"])
    assert read("b.xlsx", sheet="june")[0] == COLUMNS
    with raises("no-such-sheet", "June"):
        read("b.xlsx", sheet="Juni")


def test_errors_are_missing_and_formulas_without_values_stop():
    write_xlsx("a.xlsx", [["y", "a", "twice"], [0, 1.5, "=B2*2"], [1, "#DIV/0!", "=B3*2"]])
    columns, findings = read("a.xlsx")
    assert (columns["a"], findings["error-cells"].stops) == ([1.5, None], False)
    assert (findings["formula-without-value"].column, findings["formula-without-value"].stops) == ("twice", True)
    assert list(read("a.xlsx", skipped=["twice"])[1]) == ["error-cells"]


def test_a_stored_number_keeps_its_value_among_numbers_typed_as_text():
    write_xlsx("a.xlsx", [["x", "y"], [1.234, 0], ["2,5", 1], ["NA", 0]])
    assert read("a.xlsx")[0]["x"] == [1.234, 2.5, None]


def test_a_cell_in_a_sheets_far_corner_is_refused_before_it_fills_the_memory():
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save("a.xlsx")
    with raises("too-large"):
        read("a.xlsx")


def test_long_ids_stay_exact_or_stop_the_run():
    ids = [202600000000000001, 202600000000000002, None]
    pq.write_table(pa.table({"patient": ids, "y": [0, 1, 0]}), "a.parquet")
    assert read("a.parquet", provider_column="patient")[0]["patient"] == [str(ids[0]), str(ids[1]), None]
    write_xlsx("a.xlsx", [["patient", "y"], [ids[0], 0], [ids[1], 1]])
    Path("a.csv").write_text("patient;y\n2,026E+17;0\n2,026E+17;1\n")
    assert all(read(name, provider_column="patient")[1]["rounded-ids"].stops for name in ("a.xlsx", "a.csv"))


def test_parquets_types_keep_their_meaning_and_bytes_do_no_harm():
    cells = {
        "dose": [decimal.Decimal("1.10"), None],
        "died": [True, None],
        "ward": pa.array(["a", "b"]).dictionary_encode(),
        "blob": [b"\xff", b"\x80"],
        "list": [[1], []],
    }
    pq.write_table(pa.table(cells), "a.parquet")
    assert read("a.parquet", skipped=["blob", "list"])[0] == {
        "dose": [1.1, None],
        "died": ["True", None],
        "ward": ["a", "b"],
    }
    pd.DataFrame({"y": [0, 1]}).rename_axis("patient").to_parquet("b.parquet")
    assert read("b.parquet", provider_column="patient")[0]["patient"] == ["0", "1"]


@pytest.mark.parametrize("ending", ["xlsx", "parquet", "sav", "dta", "xpt"])
def test_dates_and_times_become_iso_text(ending):
    days = [datetime.date(2026, 2, 1), None, datetime.date(2026, 12, 31)]
    moments = pd.to_datetime(["2026-02-01 00:00", None, "2026-02-01 10:30"])
    WRITERS[ending](pd.DataFrame({"day": days, "moment": moments, "y": [0, 1, 0]}), f"a.{ending}")
    columns, _ = read(f"a.{ending}")
    assert columns["day"] == ["2026-02-01", None, "2026-12-31"]
    assert columns["moment"] == ["2026-02-01 00:00:00", None, "2026-02-01 10:30:00"]


@pytest.fixture
def spss():
    cells = {"sex": [1, 2, 9, 1], "age": [50, 999, 60, 70], "pain": [0, 3, 7, 10], "died": [0, 1, 1, 0]}
    labels = {
        "sex": {1: "male", 2: "female", 9: "other"},
        "age": {999: "not recorded"},
        "pain": {0: "none", 10: "worst"},
        "died": {0: "survived", 1: "died"},
    }
    pyreadstat.write_sav(pd.DataFrame(cells), "a.sav", variable_value_labels=labels, missing_ranges={"sex": [9]})
    return "a.sav"


def test_labelled_codes_are_categories_and_a_few_labels_leave_a_number(spss):
    assert read(spss, texts=["died"], outcomes=["died"])[0] == {
        "sex": ["male", "female", None, "male"],
        "age": [50, None, 60, 70],
        "pain": [0, 3, 7, 10],
        "died": ["0", "1", "1", "0"],
    }


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"texts": ["sex"], "listed": {"sex": ["1", "2"]}}, ["1", "2", None, "1"]),
        ({"texts": ["sex"], "listed": {"sex": ["male", "female", "other"]}}, ["male", "female", "other", "male"]),
        ({"numbers": ["sex"]}, [1, 2, None, 1]),
        ({"missing": {"sex": ["female"]}}, ["male", None, None, "male"]),
        ({"missing": {"sex": ["2"]}}, ["male", None, None, "male"]),
        ({"offer": {"sex": {"values": {"1": "m", "2": "f"}}}}, ["m", "f", None, "m"]),
        ({"offer": {"sex": {"values": {"male": "m", "female": "f"}}}}, ["m", "f", None, "m"]),
    ],
)
def test_a_study_may_name_codes_or_labels(spss, keys, expected):
    assert read(spss, **keys)[0]["sex"] == expected


def test_statas_lettered_missing_codes_are_missing():
    frame = pd.DataFrame({"age": [50.0, "a", 60.0]})
    pyreadstat.write_dta(frame, "a.dta", missing_user_values={"age": ["a"]})
    assert read("a.dta")[0] == {"age": [50, None, 60]}


@pytest.mark.parametrize("ending", [*WRITERS, "sas7bdat"])
def test_a_damaged_file_is_read_or_refused_in_words(ending):
    path = Path(f"a.{ending}")
    WRITERS.get(ending, WRITERS["xpt"])(pd.DataFrame({"age": range(40), "ward": list("ab") * 20}), path)
    whole = path.read_bytes()
    generator = random.Random(0)
    refused = []
    for trial in range(12):
        place = generator.randrange(len(whole))
        path.write_bytes(whole[:place] + (b"\xff\x00\xfe" + whole[place + 3 :] if trial % 2 else b""))
        try:
            read(path, wanted=["age"])
        except UsageError as error:
            refused.append(str(error))
    assert len(refused) >= 6  # each file that was cut short
    assert all(path.name in message for message in refused)
