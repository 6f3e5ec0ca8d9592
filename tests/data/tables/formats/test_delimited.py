"""Text exports as hospitals' systems write them."""

import gzip
from pathlib import Path

import pytest

from tests.support.errors import raises
from tests.support.table_files import read, read_text
from umbel.common.findings import settle
from umbel.data.tables import decoding

ROWS = "a,50,1.5,0\nb,60,2.5,1\na,70,3.5,1\nb,80,4.5,0\n"
CLEAN = "site,age,dose,y\n" + ROWS
COLUMNS = {"site": list("abab"), "age": [50, 60, 70, 80], "dose": [1.5, 2.5, 3.5, 4.5], "y": [0, 1, 1, 0]}
FRAMED = "".join(f"|{line.replace(',', ' |')}|\n" for line in CLEAN.splitlines())

EXPORTS = {
    "units under the header": CLEAN.replace("y\n", "y\n,years,mg/dL,\n"),
    "labels under the header": CLEAN.replace("y\n", "y\nHospital,Age at entry,Daily dose,Died?\n"),
    "labels above the header": "Hospital,Age at entry,Daily dose,Died?\n" + CLEAN,
    "groups above the header": "Patient,,Treatment,\n" + CLEAN,
    "a total": CLEAN + "Total,260,12,2\n",
    "a total after a gap": CLEAN + "\nSumme:,260,,\n",
    "several summaries": CLEAN + "Mean,65,3,0.5\nSD,12.9,1.3,0.6\nMax,80,4.5,1\n",
    "subtotals": CLEAN.replace("a,70", "b Total,110,4,\na,70") + "Grand Total,260,12,\n",
    "a footnote": CLEAN + "\n* Doses are per day, by mouth\n",
    "padded footnotes": CLEAN + ",,,\nSource: the ward's system,,,\n0 = alive,1 = dead,,\n",
    "a total and a footnote": CLEAN + "Total,260,12,2\nExported by the ward\n",
    "a database's rule and count": CLEAN.replace("y\n", "y\n----,---,----,-\n") + "\n(4 rows affected)\n",
    "a framed list": "Ward list\n" + "-" * 20 + "\n" + FRAMED.replace("y|\n", "y|\n|" + "-" * 18 + "|\n") + "-" * 20,
    "a repeated header": CLEAN.replace("a,70", "\ufeffsite,age,dose,y\na,70"),
    "separators at the rows' ends": "site,age,dose,y\n" + ROWS.replace("\n", ",\n"),
    "a separator at the header's end": "site,age,dose,y,\n" + ROWS,
    "a title with many commas": "Ward 7, beds 1, 2, 3, 4 and 5\n" + CLEAN,
    "a quote in the title": '"Ward 7, June\n' + CLEAN,
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_clean_table(name):
    columns, findings = read_text(EXPORTS[name], wanted=["y"])
    assert columns == COLUMNS
    assert not any(each.stops for each in findings.values())


def test_a_row_of_sums_without_a_label_is_left_out():
    rows = "".join(f"{age},{age % 2}\n" for age in range(40, 70))
    columns, findings = read_text(f"age,y\n{rows}{sum(range(40, 70))},15\n")
    assert (columns["age"], list(findings)) == (list(range(40, 70)), ["totals-left-out"])


@pytest.mark.parametrize(
    "content",
    [
        "resection,age,y\ntotal,50,0\npartial,60,1\ntotal,70,1\n",
        "name,age,y\nAnn,50,0\nBo,60,1\nMax,70,1\n",
        "site,age,y\nSt Mary,50,no\nSt Mary,60,yes\nSt Mary,,yes\n",
        "site,age,y\na,pending,no\nb,60,no\nc,70,yes\n",
        "id,troponin,y\np1,<0.01,maybe\np2,0.2,no\np3,0.3,yes\n",
    ],
)
def test_an_odd_patient_is_not_taken_for_a_total_or_for_units(content):
    assert len(read_text(content)[0]["y"]) == 3


def test_a_header_of_two_rows_is_joined_and_a_study_may_use_the_lower_title():
    content = "age,pressure,,died\n,upper,lower,\n50,120,80,0\n60,130,85,1\n"
    assert list(read_text(content, wanted=["died"])[0]) == ["age", "pressure upper", "pressure lower", "died"]
    assert read_text(content, wanted=["died", "lower"], others=False)[0] == {"lower": [80, 85], "died": [0, 1]}
    content = "Patient,Entry,,Discharge,\nid,hb,y,hb,crp\n1,12,0,13,5\n2,11,1,14,6\n"
    assert list(read_text(content, wanted=["y"])[0]) == ["id", "Entry hb", "y", "Discharge hb", "crp"]


def test_a_title_may_have_a_line_break():
    assert read_text('y,"weight\r\n(kg)"\r\n0,70\r\n1,80\r\n', wanted=["weight (kg)"])[0]["weight (kg)"] == [70, 80]


@pytest.mark.parametrize("broken", [{3: '"see letter'}, {3: '"see letter', 6: 'height 5 ft 3"'}, {9: '"see letter'}])
def test_a_stray_quote_is_refused_with_its_line(broken):
    rows = "".join(f"a,{row % 2},{broken.get(row, 'fine')}\n" for row in range(2, 10))
    with raises("invalid-csv", f"line {min(broken)}"):
        read_text("site,y,note\n" + rows, skipped=["note"])


def test_honest_quotes_are_read():
    columns, _ = read_text('y,note\n0,"two, short\nlines, here"\n1,5 ft 3"\n0,"said ""no"""\n')
    assert columns == {"y": [0, 1, 0], "note": ["two, short\nlines, here", '5 ft 3"', 'said "no"']}


@pytest.mark.parametrize("tail", ["a,50\n", "a note\nb,60,2.5,1\n", "a,5,0,1.5,0\n"])
def test_a_row_of_another_width_is_refused(tail):
    with raises("ragged-row", "row 6"):
        read_text(CLEAN + tail)


def test_a_column_that_is_not_used_cannot_make_a_file_fail():
    Path("table.csv").write_bytes(b"age,note,note,dose,y\n50,\x81\x8d,,1.5,0\n60,,late,1e99,1\n")
    assert read("table.csv", wanted=["age", "y"], others=False) == ({"age": [50, 60], "y": [0, 1]}, {})


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_excels_encodings_are_found(codec):
    columns, findings = read_text("Größe;°C;Geschlecht\n1,75;37,5;männlich\n", written_as=codec)
    assert columns == {"Größe": [1.75], "°C": [37.5], "Geschlecht": ["männlich"]}
    if codec == "cp1252":
        assert ("männlich" in str(findings["read-as-cp1252"]), findings["read-as-cp1252"].stops) == (True, False)
    else:
        assert findings == {}


@pytest.mark.parametrize(
    "words", ["décédé à", "MÜLLER ÖZ", "niño años", "µg/L °C", "½ ±", "€ §", "Åsa själv", "não é", "É Ö", "m² \u2013x"]
)
def test_western_words_and_signs_are_read_however_few(words):
    for count in (1, 200):
        cells = words.split() * count
        assert read_text("x;y\n" + "".join(f"{cell};1\n" for cell in cells), written_as="cp1252")[0]["x"] == cells


@pytest.mark.parametrize(
    ("codec", "word", "code"),
    [
        ("cp1251", "мужчина", "read-as-cp1252"),
        ("gbk", "男性", "read-as-cp1252"),
        ("shift_jis", "男性です", "not-utf-8"),
        ("utf-16-le", "muž", "utf-16"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(codec, word, code):
    content = "sex,y\n" + f"{word},0\n" * 3
    with raises(code, "task.encoding"):
        settle(read_text(content, written_as=codec)[1].values(), ())
    for written_as in (codec, "utf-8"):
        assert read_text(content, written_as=written_as, encoding=codec)[0]["sex"] == [word] * 3


def test_a_wrong_guess_of_cp1252_stops_where_it_could_change_the_result():
    czech = read_text("x,y\nano,0\nnezjištěno,1\n", written_as="cp1250", missing={"x": ["nezjištěno"]})[1]
    assert czech["read-as-cp1252"].stops
    Path("joined.csv").write_bytes("x,y\nmännlich,0\n".encode() + "männlich,1\n".encode("cp1252"))
    assert read("joined.csv")[1]["read-as-cp1252"].stops


def test_a_title_in_another_encoding_is_not_called_absent():
    with raises("not-utf-8", "task.encoding"):
        read_text("возраст,y\n50,0\n", written_as="cp1251", wanted=["возраст"])


def test_a_name_that_is_no_encoding_is_refused():
    with raises("unknown-encoding", "'zip'"):
        read_text(CLEAN, encoding="zip")


def test_a_file_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_UNPACKED_BYTES", 1 << 20)
    Path("table.csv.gz").write_bytes(gzip.compress(b"1,2\n" * (1 << 20), 1))
    with raises("too-large"):
        read("table.csv.gz")


def test_a_text_export_may_be_named_as_a_workbook_and_a_web_page_may_not():
    assert read_text(CLEAN.replace(",", "\t"), name="export.xls", written_as="utf-16")[0] == COLUMNS
    with raises("unknown-format"):
        read_text("<html><table><tr><td>y</td></tr></table></html>", name="export.xls")
