import csv
import gzip
import json
import math
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import umbel
from tests.support.errors import logged, raises
from tests.support.runs import CLIENT_DP, lines
from tests.support.sites import Line
from umbel.common.wire.frames import Status
from umbel.tasks.text import TextTask

TEXTS = [("Zoë", 'One, two; "three"\nfour.'), ("Al", "Café au lait"), ("Zoë", "It's five")]
RHYME = "the cat sat on a mat and then ran up my hill"


def write_table(records, path="texts.jsonl"):
    Path(path).write_text("".join(json.dumps({"user": user, "text": text}) + "\n" for user, text in records))
    return Path(path)


def task_for(path, **keys):
    return TextTask(path=Path(path), **{"window": 4, "width": 8} | keys).resolved()


def streams(task, split="train"):
    data, found = task.load(split), {}
    for user, row in zip(data.sites, data.examples.tensors[0].tolist(), strict=True):
        found.setdefault(user, []).extend(task._vocabulary[number] for number in row[task.window + 1 :] if number >= 0)
    return {user: " ".join(words) for user, words in found.items()}


def as_csv():
    with Path("texts.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [("Id", " Text", "USER"), *((1, text, user) for user, text in TEXTS), ()]
        )
    return "texts.csv"


def as_gzip():
    Path("texts.jsonl.gz").write_bytes(gzip.compress(write_table(TEXTS).read_bytes().replace(b"\n", b"\r\n\r\n")))
    return "texts.jsonl.gz"


def as_folder():
    Path("authors").mkdir()
    Path("authors/Zoë").write_text("\n".join(json.dumps(text) for user, text in TEXTS if user == "Zoë"))
    Path("authors/Al.txt").write_text("Cafe\N{COMBINING ACUTE ACCENT} au lait\n")
    Path("authors/.DS_Store").write_bytes(b"\xff")
    return "authors"


@pytest.mark.parametrize("write", [lambda: write_table(TEXTS), as_csv, as_gzip, as_folder])
def test_every_form_gives_the_same_words(write):
    assert streams(task_for(write())) == {"Al": "café au lait <end>", "Zoë": "one two three four <end> it's five <end>"}


@pytest.mark.parametrize(
    ("name", "content", "code", "names"),
    [
        ("a.jsonl", b"", "no-text", []),
        ("a.csv", b"", "empty-file", []),
        ("a.csv", b"user,words\na,b\n", "column-not-in-header", ["line 1", "'text'"]),
        ("a.csv", b'user,text\na,b\nc,"d\n', "invalid-csv", ["line 3"]),
        ("a.csv", b"user,text\na,b, and c\n", "ragged-row", ["line 2"]),
        ("a.jsonl", b'{"user": "a", "text": "b"}\n{"author": "a"}', "missing-field", ["line 2", "'user'"]),
        ("a.jsonl", b'{"user": "a", "text": "b"}\n\n{"user": "\xe9"}', "not-utf-8", ["line 3"]),
        ("a.jsonl", b"[1]", "not-a-json-object", ["line 1"]),
        ("a.jsonl.gz", b"plain", "unreadable-file", ["gzip"]),
    ],
)
def test_bad_input_is_named(name, content, code, names):
    Path(name).write_bytes(content)
    with raises(code, name, *names, kind=umbel.UsageError):
        task_for(name)


def test_the_end_is_held_out_and_little_text_is_kept_or_reported(caplog):
    task = task_for(write_table([("long", RHYME), ("short", "Yes"), ("mute", "...")]), test_share=0.25)
    assert streams(task) == {"long": "the cat sat on a mat and then ran up", "short": "yes <end>"}
    assert streams(task, "test") == {"long": "<unk> <unk> <end>"}  # the vocabulary never saw the test split
    assert "mute" in logged(caplog, "too-few-words")[0]


def test_the_metrics_are_a_plain_pass_over_the_words_and_the_gradient_stops_at_the_window():
    task = task_for(write_table([("a", RHYME)]), window=7, dropout=0, vocabulary_size=8)
    model, batch = task.build_model(), task.batch(task.load("train").examples, torch.arange(2), training=True)
    tokens = torch.tensor([1] * 8 + task._numbers([*RHYME.split(), "<end>"]))

    def plain(first, last):
        hidden = model.embedding(tokens[None, first : last + 7])
        for layer in model.layers:
            hidden = layer(hidden)[0]
        return model.decoder(hidden[0, 7:])

    loss = cross_entropy(torch.cat([plain(0, 7), plain(7, 13)]), tokens[8:]).item()
    with torch.no_grad():
        assert task.evaluate(model, [(batch, 2)])["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    seen = []
    model.embedding.register_forward_hook(lambda _, __, output: seen.append(output.requires_grad))
    task.loss(model, batch)
    assert (seen, model.decoder.weight is model.embedding.weight) == ([False, True], True)


@pytest.fixture
def rhymes():
    path = write_table([(f"poet {n % 3}", RHYME) for n in range(60)])
    small = {"task.window": 8, "task.width": 24, "task.layers": 1, "train.lr": 2, "clients.per_round": None}
    return small | {"task.path": str(path), "rounds": 1}


def test_it_learns_adapts_and_predicts(rhymes):
    changes = {"rounds": 12, "train.epochs": 2, "clients.holdout": 0.2, "adapt.epochs": 1, "adapt.alone_epochs": 1}
    result = umbel.simulate("next-word", overrides=rhymes | changes)
    assert (result.metrics[-1]["test_accuracy"] > 0.9, result.metrics[-1]["clients"]) == (True, 3)
    means = umbel.adapt(result.folder)["means"]
    assert (len(means), means["chosen"] > means["alone"]) == (7, True)
    Path("asked.txt").write_text("The cat\n\nand then ran")
    assert [line["next"] for line in lines(umbel.predict(result.folder, "asked.txt", site="poet 0")[0])] == [
        "sat",
        "up",
    ]


def test_a_vocabulary_from_the_data_is_flagged_under_privacy_and_refused_at_a_real_site(rhymes):
    Path("words.txt").write_text("<unk>\nthe 900\ncat 12\n")
    for public in ({}, {"task.vocabulary_path": "words.txt"}):
        result = umbel.simulate("next-word", overrides=rhymes | public | CLIENT_DP | {"clients.count": 3})
        assert ("vocabulary" in result.guarantee) == (not public)
        reply = Line({"task.name": "text", "task.path": rhymes["task.path"], **public}).join()
        assert reply.status is (Status.OK if public else Status.REFUSED)


def test_scripts_with_marks_keep_their_words_and_long_names_their_files():
    name = "Константин Константинович Рокоссовский " * 3
    path = write_table([(name, "हिन्दी भाषा")])
    assert list(streams(task_for(path)).values()) == ["हिन्दी भाषा <end>"]
    changes = {"task.path": str(path), "task.width": 4, "rounds": 1, "uplink.codec": "sign", "evaluate.central": False}
    assert umbel.simulate("next-word", overrides=changes).metrics[0]["clients"] == 1


def test_a_folder_with_a_table_is_not_read_as_one_author(tmp_path):
    write_table(TEXTS)
    with raises("table-among-authors", "texts.jsonl", kind=umbel.UsageError):
        task_for(tmp_path)
