"""The layout of a paper: methods as rows, settings as columns, and the best in bold."""

import re
from pathlib import Path
from xml.dom import minidom

import pytest
import tomli_w

import umbel
from tests.support.errors import raises
from tests.support.runs import blobs, rows
from tests.support.studies import forge, planned, quick_study

METHODS = {"A": {}, "B": {"train.lr": 0.2}, "C": {"train.lr": 0.3}}
LAST = {"round": "last"}
BOLD = {"md": r"\*\*(.+?)\*\*", "tex": r"\\textbf\{(.+?)\}", "html": r"<b>(.+?)</b>"}


def bold(name):
    text = Path("study", name).read_text().split("</table>")[0]
    return re.findall(BOLD[name.partition(".")[2]], text)


def test_each_format_has_the_best_of_each_setting_and_ties_share_it(command, monkeypatch):
    monkeypatch.setattr("umbel.studies.table.page._chart", lambda *_: None)
    keys = {"rows": METHODS, "grid": {"clients.count": [1, 2]}, "published": {"source": "X", "rows": {"D": 0.99}}}
    quick_study(**keys, table=LAST)
    for count, scores in ((1, (0.7, 0.9, 0.8)), (2, (0.6001, 0.5, 0.6004))):
        for row, score in zip(METHODS, scores, strict=True):
            forge(f"{row}/clients.count={count}/seed=0", test_accuracy=score, test_loss=score, backdoor_success=score)
    Path("s.toml").write_text(tomli_w.dumps({"experiment": blobs({"rounds": 1}), **keys, "table": LAST}))
    status, out, _ = command("study", "s.toml", "--out", "study")
    assert Path("study/paper.md").read_text().splitlines()[:6] == [
        "|  | clients.count=1 | clients.count=2 | published |",
        "| --- | --- | --- | --- |",
        "| A | 0.700 | **0.600** |  |",
        "| B | **0.900** | 0.500 |  |",
        "| C | 0.800 | **0.600** |  |",
        "| D (published) |  |  | 0.990 (note 1) |",
    ]
    assert bold("paper.tex") == bold("report.html") == ["0.600", "0.900", "0.600"]
    assert bold("table.md") == bold("table.tex") == ["0.900", "0.600", "0.600"]
    assert (status, ["B", "0.900", "*", "0.500"] in [line.split() for line in out.splitlines()]) == (0, True)
    in_file = [(row["clients.count=2"], row["clients.count=2 best"]) for row in rows("study/paper.csv")]
    assert in_file == [("0.6001", "True"), ("0.5", "False"), ("0.6004", "True"), ("", "")]
    lowest = ["0.700", "0.500"]
    for table, expected in [
        ({"metric": "loss"}, lowest),
        ({"metric": "accuracy", "best": "lowest"}, lowest),
        ({"metric": "backdoor_success"}, []),
        ({"metric": "backdoor_success", "best": "lowest"}, lowest),
    ]:
        quick_study(**keys, table=LAST | table)
        assert bold("paper.md") == expected, table


@pytest.mark.slow
def test_a_mean_of_survivors_is_never_best_and_a_failure_is_never_blank():
    keys = {"rows": METHODS | {"D": {"task.nan_groups": list(range(24))}}, "seeds": 2, "table": LAST}
    quick_study(**keys)
    for row, scores in {"A": (0.99, None), "B": (0.7, 0.8), "C": (0.6, 0.8)}.items():
        for seed, score in enumerate(scores):
            forge(f"{row}/all/seed={seed}", test_accuracy=score)
    assert [line["best"] for line in quick_study(**keys)] == [False, True, False, False]
    text = Path("study/paper.md").read_text()
    assert "| A | 0.990 (1 of 2 runs, note 1) |" in text
    assert "| D | no result (note 2) |" in text
    assert "under two standard errors" in text


def test_an_earlier_round_never_stands_in_for_a_last_one_without_a_score():
    changes = {"rounds": 2, "clients.holdout": 0.4, "evaluate.sites": True}
    table = LAST | {"metric": "site_test_loss"}
    quick_study(changes, table=table)
    path = Path("study/all/all/seed=0/metrics.jsonl")
    before, _, after = path.read_text().rpartition("site_test_loss")
    path.write_text(f"{before}gone{after}")
    assert quick_study(changes, table=table)[0]["runs"] == 0


@pytest.mark.slow
def test_no_name_of_a_row_spoils_a_file():
    names = ["table.csv", "Paper.md", "config.toml", "\x1b[31mred", "<b>a|b</b> **$x$"]
    file = {"experiment": blobs({"rounds": 1, "clients.count": 1}), "rows": {name: {} for name in names}}
    assert [line["row"] for line in umbel.study(file, out="study", workers=1)] == names
    minidom.parse("study/rounds.svg")
    files = [path for path in Path("study").iterdir() if path.is_file() and path.suffix != ".pdf"]
    assert not any("\x1b" in path.read_text() for path in files)
    assert [row["row"] for row in rows("study/paper.csv")][:4] == [*names[:3], r"\x1b[31mred"]
    assert "<b>a" not in Path("study/report.html").read_text() + Path("study/paper.md").read_text()


@pytest.mark.parametrize(
    ("keys", "code"), [({"rows": {" ": {}}}, "invalid-setting"), ({"grid": {"task.model": [1, "1"]}}, "bad-grid")]
)
def test_names_that_would_share_a_folder_are_refused(keys, code):
    with raises(code):
        planned(**keys)


def test_the_list_of_recipes_has_a_space_after_every_name(command):
    assert [line.split()[0] for line in command("recipes")[1].splitlines()] == list(umbel.recipes())
