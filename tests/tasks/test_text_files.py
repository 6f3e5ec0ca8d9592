"""Tables of text, word lists and documents as people export them."""

import json
from pathlib import Path

import pandas as pd
import pytest

import umbel
from tests.support.errors import logged, raises
from tests.support.pages import tiny_models
from tests.support.table_files import write_xlsx
from umbel.data.folders import Remarks
from umbel.data.texts import read_texts
from umbel.tasks.docvqa import DocVqaTask
from umbel.tasks.docvqa.questions import _check_corners
from umbel.tasks.docvqa.records import STOPPING, check_providers, find_records, parse_record
from umbel.tasks.text import TextTask

PERSIAN = "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645"
RECORD = {"question": "total", "answers": ["9"], "words": ["a", "b"], "boxes": [[0.1, 0.1, 0.2, 0.2]] * 2}


def texts(path):
    return [each[:2] for each in read_texts(Path(path), user_column="user", text_column="text")]


@pytest.mark.parametrize(
    ("name", "content", "left_out"),
    [
        ("a.jsonl", '{"user": 7.0, "text": "hi"}\n{"user": 8, "text": "yo"}\n', None),
        (
            "a.jsonl",
            '{"user": 7, "text": "hi"}\n{"user": 7, "text": null}\n{"user": 8, "text": "yo"}',
            ("null-text", 1),
        ),
        (
            "a.jsonl",
            '{"user": 7, "text": "hi"}\n{"user": NaN, "text": "x"}\n{"user": 8, "text": "yo"}',
            ("missing-user", 1),
        ),
        ("a.csv", "user,text\n7,hi\nnan,x\nNULL,y\n8,yo\n", ("missing-user", 2)),
        ("a.csv", "sep=;\nuser;text\n7;hi\n8;yo\n", None),
        ("a.csv", "Chats of June, all users\n\nUser,Text\n7,hi\n8,yo\n", None),
    ],
)
def test_an_export_gives_the_clean_texts(name, content, left_out, caplog):
    Path(name).write_text(content)
    assert texts(name) == [("7", "hi"), ("8", "yo")]
    counted = [(record.code, int(record.getMessage().split()[0])) for record in caplog.records]
    assert counted == ([left_out] if left_out else [])


def test_a_quote_in_a_plain_tsv_is_only_a_character():
    Path("a.tsv").write_text('user\ttext\na\t"well then\nb\tmine\nc\t5 ft 3"\n')
    assert texts("a.tsv") == [("a", '"well then'), ("b", "mine"), ("c", '5 ft 3"')]
    Path("a.tsv").write_text('user\ttext\na\t"two\nlines, ""quoted"""\n')
    assert texts("a.tsv") == [("a", 'two\nlines, "quoted"')]


def test_an_author_may_have_a_folder():
    for name in ("ann/1.txt", "ann/2.txt", "bob/old/1.txt"):
        Path("all", name).parent.mkdir(parents=True, exist_ok=True)
        Path("all", name).write_text("hi")
    assert [user for user, _ in texts("all")] == ["ann", "ann", "bob"]


@pytest.mark.parametrize(
    ("conventions", "words"),
    [(2, {"hospital", "caf\u00e9"}), (1, {"hos", "pi", "tal", "hospital", "caf\u00e9"})],
)
def test_soft_hyphens_cut_no_word_except_in_a_stored_run(conventions, words):
    Path("a.csv").write_text("user,text\na,hos\u00adpi\u00adtal caf\u00e9\nb,hospital cafe\u0301\n")
    experiment = {"conventions": conventions, "rounds": 1, "evaluate": {"central": False}}
    run = umbel.simulate(experiment | {"task": {"name": "text", "path": "a.csv", "width": 4, "window": 2}}, out="run")
    listed = (umbel.export(run, out="model") / "words.txt").read_text().split()
    assert set(listed) - {"<unk>", "<end>"} == words


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ("[deleted],so it goes", "placeholder-user"),
        ("Anonymous,so it goes", "placeholder-user"),
        ("b,NA", ""),
        ("b,[removed]", ""),
        ("Anna,the cyst was [removed] in May", ""),
    ],
)
def test_only_a_placeholder_for_an_author_is_told_of(row, warning, caplog):
    Path("a.csv").write_text(f"user,text\na,ward\n{row}\n")
    assert len(list(read_texts(Path("a.csv"), user_column="user", text_column="text"))) == 2
    assert logged(caplog, warning) if warning else not caplog.text


def test_a_joiner_is_part_of_a_word_unless_the_runs_vocabulary_was_cut_at_it():
    Path("a.csv").write_text(f"user,text\na,{PERSIAN}\n")
    assert TextTask(path="a.csv").resolved().words == (PERSIAN,)
    stored = TextTask(path="a.csv", words=PERSIAN.split("\u200c"), window=3)
    assert stored.load("train").examples[0][0][-3:].tolist() == [2, 3, 1]


@pytest.mark.parametrize(
    "content",
    [
        "the\ncat\n",
        "the 90\ncat 5\n",
        "1\tthe\t90\n2\tcat\t5\n",
        "rank,word,share\n1,the,0.9\n2,cat,0.1\n",
        "90 the\n5 cat",
    ],
)
def test_a_word_list_may_have_ranks_counts_and_a_header(content):
    Path("words.txt").write_text(content)
    assert TextTask(vocabulary_path="words.txt").resolved().words == ("the", "cat")


@pytest.mark.parametrize(
    ("given", "read"), [(float("nan"), None), ("nan", None), (None, None), (12.0, "12"), ("Nan", "Nan")]
)
def test_a_missing_provider_is_never_called_nan(given, read):
    assert parse_record(RECORD | {"provider": given}, "line 1", Path()).provider == read


def test_boxes_with_a_width_and_a_height_are_refused():
    with raises("boxes-reversed", "line 1", kind=umbel.UsageError):
        _check_corners([parse_record(RECORD | {"boxes": [[0.5, 0.7, 0.1, 0.03]] * 2}, "line 1", Path())])


def test_questions_for_validation_are_the_test_split_and_other_files_get_a_word(caplog):
    for name in ("train", "validation", "extra"):
        Path(f"{name}.jsonl").write_text(json.dumps(RECORD | {"question": name}))
    Path("test.json").write_text("[]")
    remarks = Remarks()
    questions = [record.question for split in ("train", "test") for record in find_records(Path(), split, remarks)]
    assert questions == ["train", "validation"]
    remarks.warn()
    assert "extra.jsonl, test.json" in logged(caplog, "unused-files")[0]


def test_the_header_of_a_joined_export_is_no_author():
    Path("a.csv").write_text("user,text\nann,hi\n\ufeffuser,text\nbob,yo\n", encoding="utf-8")
    assert texts("a.csv") == [("ann", "hi"), ("bob", "yo")]


def test_a_provider_in_both_splits_is_told_of():
    record = parse_record(RECORD | {"provider": "x"}, "here", Path())
    check_providers([record], [record], remarks := Remarks())
    assert [(each.code, each.stops) for each in remarks.findings(STOPPING)] == [("provider-in-both-splits", False)]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_is_refused(encoding):
    Path("authors").mkdir()
    Path("authors/ann.txt").write_text("good day\n", encoding=encoding)
    with raises("utf-16", "ann.txt", kind=umbel.UsageError):
        texts("authors")


NOTES = pd.DataFrame({"User": [7, 8], "text": ["Grüße vom Café", "NA,\nnone"], "other": [1.5, None]})


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda path: NOTES.to_csv(path, index=False, sep=";", encoding="cp1252")),
        ("a.txt", lambda path: NOTES.to_csv(path, index=False, sep="\t", encoding="utf-16")),
        ("a.xlsx", lambda path: NOTES.to_excel(path, index=False)),
        ("a.parquet", NOTES.to_parquet),
        ("a.dta", lambda path: NOTES.to_stata(path, version=118)),
    ],
)
def test_texts_are_read_from_every_format_of_table(name, write):
    write(name)
    assert texts(name) == [("7", "Grüße vom Café"), ("8", "NA,\nnone")]


@pytest.mark.parametrize(
    ("codec", "word"), [("cp1250", "člověk"), ("cp1254", "a\u011fr\u0131s\u0131"), ("cp1251", "больной")]
)
def test_text_that_cp1252_would_garble_is_refused_until_its_encoding_is_named(codec, word):
    Path("a.csv").write_text(f"user,text\na,{word}\n", encoding=codec)
    with pytest.raises(umbel.UsageError, match=r"task\.encoding"):
        TextTask(path="a.csv").resolved()
    assert TextTask(path="a.csv", encoding=codec).resolved().words == (word,)


def test_the_text_task_reads_the_named_sheet():
    write_xlsx("a.xlsx", [["user", "text"], ["a", "may"]], June=[["user", "text"], ["a", "june"]])
    assert TextTask(path="a.xlsx", sheet="June").resolved().words == ("june",)


def test_two_stray_quotes_do_not_swallow_the_texts_between_them():
    Path("a.csv").write_text('user,text\n1,hi\n2,"well then\n3,mine\n4,5 ft 3"\n')
    with raises("invalid-csv", "line 3"):
        texts("a.csv")


@pytest.mark.parametrize(("answers", "code"), [([8.9], "numeric-answer"), ("['9', '9.00']", "answers-as-one-text")])
def test_an_answer_that_could_be_misread_stops_only_a_new_run(answers, code, tmp_path):
    Path("train.jsonl").write_text("\n".join(json.dumps(RECORD | {"answers": each}) for each in (answers, ["8.90"], 7)))
    stored = DocVqaTask(path=Path(), pretrained_path=tiny_models(tmp_path)["task.pretrained_path"])
    with raises(code, "line 1", kind=umbel.UsageError):
        stored.for_new_run().load("train")
    for task in (stored, stored.model_copy(update={"accept": (code,)}).for_new_run()):
        assert [question.answers for question in task.load("train").examples][1:] == [("8.90",), ("7",)]
