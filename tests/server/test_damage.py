"""Stored files that somebody has edited or moved, and settings that are valid but absurd."""

import errno
import shutil
from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.hospitals import write_patients
from tests.support.runs import rows, same_bits, simulate, simulate_through, weights
from umbel.common.storage.state import save_state
from umbel.server.logs import Tail

HARMLESS = {
    "crlf": lambda content: content.replace(b"\n", b"\r\n"),
    "bom": lambda content: b"\xef\xbb\xbf" + content,
    "no last newline": lambda content: content[:-1],
}
HARMFUL = {
    "cut": lambda content: content[:-9],
    "a line less": lambda content: content.split(b"\n", 1)[1],
    "a note": lambda content: b"checked\n" + content,
    "a line twice": lambda content: content[: content.index(b"\n") + 1] + content,
    "empty": lambda content: b"",
}
LOGS = ["metrics.jsonl", "traffic.csv", "participation.csv"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("edit", HARMLESS)
def test_logs_that_an_editor_has_saved_are_mended(edit):
    run = simulate({"rounds": 2}).folder
    for name in LOGS:
        (run / name).write_bytes(HARMLESS[edit]((run / name).read_bytes()))
    whole = simulate({"rounds": 3}).folder
    assert [line["round"] for line in umbel.resume(run, overrides={"rounds": 3}).metrics] == [1, 2, 3]
    assert [rows(run / name) for name in LOGS[1:]] == [rows(whole / name) for name in LOGS[1:]]


@pytest.mark.parametrize("name", LOGS)
def test_a_changed_log_is_refused_before_anything_is_written(name):
    original = simulate({"rounds": 2}).folder
    for label, edit in HARMFUL.items():
        run = shutil.copytree(original, Path(label))
        (run / name).write_bytes(edit((run / name).read_bytes()))
        before = contents(run)
        with raises("damaged-file", name, kind=umbel.UsageError):
            umbel.resume(run, overrides={"rounds": 3})
        assert contents(run) == before


@pytest.mark.parametrize(
    ("name", "content"),
    [("run.json", "[]"), ("run.json", "{}"), ("run.json", '{"id": 5}'), ("events.jsonl", '{"note": "checked"}\n')],
)
def test_a_file_of_another_shape_is_named(name, content):
    run = simulate({"rounds": 1}).folder
    (run / name).write_text(content)
    with raises("damaged-file", name, kind=umbel.UsageError):
        umbel.resume(run, overrides={"rounds": 2})


def test_a_tail_gives_each_whole_line_once_and_starts_over_when_its_file_is_cut_back():
    (path := Path("log.jsonl")).write_text('{"n": 1}\n')
    tail = Tail(path)
    path.write_text('{"n": 1}\n{"n": 2}\n{"n"')
    assert (tail.new_lines(), tail.new_lines()) == ([{"n": 2}], [])
    path.write_text('{"n": 1}\n{"n": 22}\n')
    assert tail.new_lines() == [{"n": 1}, {"n": 22}]


def test_a_run_goes_on_after_it_was_moved_with_its_project():
    write_patients("project/data", {"a": 8, "b": 8})
    write_patients("held", {"c": 8})
    shutil.move("held/train", "project/data/test")
    Path("project/study.toml").write_text('rounds = 1\n[task]\nname = "image"\ndataset = "folder"\npath = "data"\n')
    whole = umbel.simulate("project/study.toml", overrides={"rounds": 2, "clients.count": 2}, out="whole")
    umbel.simulate("project/study.toml", overrides={"clients.count": 2}, out="project/runs/first")
    Path("archive").mkdir()
    Path("project").rename("archive/2026")
    assert umbel.evaluate("archive/2026/runs/first")["test_loss"] > 0
    moved = umbel.resume("archive/2026/runs/first", overrides={"rounds": 2})
    assert same_bits(weights(moved), weights(whole))


def test_a_run_in_which_no_site_ever_sent_an_update_fails():
    with raises("no-update", "3", kind=umbel.RunError):
        simulate({"speed.dropout": 1.0}, out="run")
    assert '"failed"' in Path("run/run.json").read_text()
    only_once = simulate_through(
        lambda site, number, reply: reply if number < 2 else b"", {"strategy.quorum": 0}
    ).metrics()
    assert [line["clients"] for line in only_once] == [3, 0, 0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hidden = [1000000000000]", ("too-large", "task.hidden")),
        ('[clients]\npartition = "shards"\nshards = 1000000000000', ("too-many-shards", "clients.shards")),
        ("[clients]\ncount = 1000000", ("too-many-sites", "clients.count")),
        ("a = " + "[" * 5000 + "]" * 5000, ("too-deep",)),
        ("[" + ".".join("a" * 900) + "]\nb = 1", ("too-deep",)),
        ("size = " + "9" * 5000, ("not-toml",)),
    ],
    ids=["layer", "shards", "sites", "lists", "tables", "digits"],
)
def test_an_absurd_setting_is_refused_by_name(text, expected):
    Path("study.toml").write_text(f'[task]\nname = "image"\n{text}\n')
    with raises(*expected, kind=umbel.UsageError):
        umbel.simulate("study.toml", out="run")
    assert not Path("run").exists()


def test_a_line_separator_within_a_string_is_valid_toml():
    Path("study.toml").write_text('rounds = 1\r[task]\r\nname = "image"  # a\u2028b\n', encoding="utf-8")
    assert len(umbel.simulate("study.toml").metrics) == 1


def test_names_reach_the_terminal_as_text(command):
    status, out, _ = command("simulate", "--set", "rounds=1", "--out", "run\x1b[2J\nFinished 99")
    assert (status, "\x1b" in out, "\nFinished 99" in out) == (0, False, False)
    for site in ("north", "\x1b[2Jsouth"):
        write_patients(f"data/{site}", {site[-5:]: 6})
    folder = ["--set", "task.dataset=folder", "--set", "task.path=data", "--set", "clients.partition=natural"]
    status, _, error = command("simulate", *folder)
    assert (status, "\x1b" in error, "Rename it" in error) == (2, False, True)


def test_a_simulated_site_that_cannot_save_its_state_stops_the_run_and_a_resume_mends_it(monkeypatch):
    changes = {"algorithm.name": "scaffold", "simulation.engine": "local"}
    whole = simulate(changes)

    def full_once(path, *arguments, **options):
        if "site-2" in str(path) and path.name.startswith("0000000002"):
            monkeypatch.setattr("umbel.client.records.store.save_state", save_state)
            raise OSError(errno.ENOSPC, "No space left on device")
        save_state(path, *arguments, **options)

    monkeypatch.setattr("umbel.client.records.store.save_state", full_once)
    with pytest.raises(umbel.RunError, match="No space left"):
        simulate(changes, out="cramped")
    assert same_bits(weights(umbel.resume("cramped")), weights(whole))
