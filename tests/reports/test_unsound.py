"""A run that `simulation.allow_unsound` let through says so in every output."""

from pathlib import Path

import umbel
from tests.support.runs import blobs, rows, simulate
from umbel.server.folder import RunFolder

REASON = "the proof assumes full participation"


def mark(folder):
    RunFolder(Path(folder)).set_status(unsound=[REASON])


def rows_with(word, path):
    """Return the lines of a table, in any of the formats, that have the word."""
    text = Path(path).read_text()
    lines = text.split("</table>")[0].split("<tr>")[1:] if path.endswith("html") else text.splitlines()
    return [line for line in lines if word in line]


def test_a_run_says_so_in_its_result_its_report_and_the_terminal(command):
    sound = simulate(out="run")
    assert (sound.unsound, "is unsound" in Path("run/report.html").read_text()) == ([], False)
    mark("run")
    assert umbel.resume("run").unsound == [REASON]
    assert f"unsound: {REASON}" in Path("run/report.html").read_text()
    assert f"unsound: {REASON}" in command("resume", "run")[1]


def test_a_study_marks_the_row_in_every_format():
    file = {"experiment": blobs({"rounds": 1}), "rows": {"plain": {}, "bold": {"train.lr": 0.2}}}
    umbel.study(file, out="study", workers=1)
    mark("study/bold/all/seed=0")
    umbel.study(file, out="study", workers=1)
    for name in ("table.csv", "runs.csv", "table.md", "table.tex", "report.html"):
        marked = ["unsound" in rows_with(row, f"study/{name}")[0] for row in ("plain", "bold")]
        assert (marked, REASON in Path("study", name).read_text()) == ([False, True], True), name


def test_a_sweep_marks_the_row():
    options = {"grid": {"train.lr": [0.1, 0.2]}, "out": "sweep"}
    umbel.sweep(blobs({"rounds": 1}), **options)
    mark("sweep/train.lr=0.2/seed=0")
    umbel.sweep(blobs({"rounds": 1}), **options)
    assert [REASON in row["notes"] for row in rows("sweep/summary.csv")] == [False, True]
    for page in ("sweep/report.html", str(umbel.report("sweep"))):
        (row,) = rows_with(f"unsound: {REASON}", page)
        assert "train.lr=0.2" in row


def test_a_comparison_marks_the_row():
    config = blobs({"rounds": 1, "clients.count": 2, "clients.holdout": 0.3})
    umbel.compare(config, out="compared")
    mark("compared/alone/site-1")
    assert umbel.compare(config, out="compared")["alone"]["site-1"]["unsound"] == [REASON]
    for name in ("comparison.csv", "comparison.html"):
        (row,) = rows_with(f"unsound: {REASON}", f"compared/{name}")
        assert "site-1 alone" in row
