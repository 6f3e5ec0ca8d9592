"""A table as people save it gives the clean table's weights, or a message with the cause."""

import gzip
from functools import cache
from pathlib import Path

import pandas as pd
import pyreadstat
import pytest

from tests.support.errors import logged, raises
from tests.support.runs import same_bits, weights
from tests.support.table_files import write_xls
from tests.support.tables import study, train, write_table
from umbel import UsageError

FRAME = study(90)
LABELS = {1: "never", 2: "former", 3: "current"}
CODED = FRAME.assign(smoker=FRAME.smoker.map({label: code for code, label in LABELS.items()}))


def text(**options):
    return FRAME.to_csv(index=False, **options)


def excel(path, *, startrow=0):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame([["Read me"]]).to_excel(book, sheet_name="notes", index=False, header=False)
        FRAME.to_excel(book, sheet_name="data", index=False, startrow=startrow)


SAVED = {
    "semicolons.csv": text(sep=";", decimal=","),
    "quoted decimal commas.csv": text(decimal=","),
    "tabs.tsv": text(sep="\t"),
    "title.csv": "Study 7, exported on Monday\n\n" + text(),
    "padded title.csv": "Study 7;;;;\n;;;;\n" + text(sep=";", decimal=",") + ";;;;\n",
    "separator line.csv": "sep=;\n" + text(sep=";"),
    "NA.csv": text(na_rep="NA"),
    "question marks.csv": text(na_rep="?"),
    "empty rows.csv": text().replace("\nnorth", "\n\n,,,,\nnorth"),
    "windows.csv": "\ufeff" + text(lineterminator="\r\n"),
    "spaces.csv": text().replace(",", ", "),
    "capitals.csv": text().replace("hospital", "Hospital").replace("ill", "ILL "),
    "reordered.csv": FRAME[FRAME.columns[::-1]].to_csv(index=False),
    "float classes.csv": FRAME.astype({"ill": float, "age": float}).to_csv(index=False),
    "packed.csv.gz": lambda path: path.write_bytes(gzip.compress(text().encode())),
    "book.xlsx": excel,
    "lower in the sheet.xlsx": lambda path: excel(path, startrow=3),
    "columns.parquet": FRAME.to_parquet,
    "western.csv": lambda path: path.write_text("Größe in µm\n" + text(sep=";", decimal=","), encoding="cp1252"),
    "unicode text.txt": lambda path: path.write_text(text(sep="\t"), encoding="utf-16"),
    "old book.xls": lambda path: write_xls(
        path, [list(FRAME), *FRAME.replace({float("nan"): None}).to_numpy().tolist()]
    ),
    "spss.sav": lambda path: pyreadstat.write_sav(CODED, path, variable_value_labels={"smoker": LABELS}),
    "stata.dta": lambda path: CODED.astype({"marker": "float32"}).to_stata(
        path, write_index=False, value_labels={"smoker": LABELS}
    ),
    "sas.xpt": lambda path: pyreadstat.write_xport(FRAME, path),
}


@cache
def clean_weights():
    return weights(train(write_table("clean.csv", FRAME), {"rounds": 1}).folder)


@pytest.mark.parametrize("name", SAVED)
def test_it_trains_to_the_same_bits(name):
    path = Path(name)
    SAVED[name](path) if callable(SAVED[name]) else path.write_bytes(SAVED[name].encode())
    assert same_bits(weights(train(path, {"rounds": 1}).folder), clean_weights())


def test_a_file_for_each_site_is_the_same_as_a_column():
    Path("sites").mkdir()
    for site, rows in FRAME.groupby("hospital"):
        write_table(f"sites/{site}.csv", rows.drop(columns="hospital"))
    assert same_bits(weights(train("sites").folder), weights(train(write_table("all.csv", FRAME)).folder))


@pytest.mark.parametrize(
    ("content", "code", "names"),
    [
        ("hospital;dose;ill\na;1,250;0\na;2,500;1\n", "ambiguous-decimal-mark", ["1,250", "task.decimal"]),
        ("hospital;dose;ill\na;1,5;0\na;2.5;1\n", "mixed-decimal-marks", ["1,5", "2.5"]),
        ("hospital,dose,ill\na,1,0\na,2,1\na,<0.5,1\n", "not-a-number", ["row 4", "'dose'", "'<0.5'"]),
        ("hospital,dose,ill\na,1,0\na,2,5,1\n", "ragged-row", ["row 3"]),
        ("hospital,dose,Dose,ill\na,1,1,0\n", "repeated-column", ["'Dose'"]),
        ("hospital,dose,sick\na,1,0\n", "column-not-in-header", ["'ill'"]),
        ("hospital,dose,ill\nZ\udc81\udc8drich,1,0\n", "not-utf-8", ["row 2", "task.encoding"]),
        ("", "empty-file", []),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(content, code, names):
    Path("table.csv").write_bytes(content.encode(errors="surrogateescape"))
    with raises(code, "table.csv", *names, kind=UsageError):
        train("table.csv")


def test_rows_that_cannot_be_used_are_counted(caplog):
    frame = FRAME.astype({"ill": float})
    frame.loc[[3, 4], "ill"] = None
    frame.loc[8, "hospital"] = None
    train(write_table("table.csv", frame), {"rounds": 1})
    no_site, no_outcome = dict.fromkeys(logged(caplog, "rows-left-out"))
    assert ("1 row" in no_site, "'hospital'" in no_site) == (True, True)
    assert ("2 row" in no_outcome, "row 5" in no_outcome) == (True, True)
