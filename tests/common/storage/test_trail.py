"""The audit trail's file: its chain, its mode, crashes and several writers."""

import hashlib
import json
import os
import pwd
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.data import require
from tests.support.errors import logged, raises
from umbel.common.storage.trail import read_trail, record, record_or_warn

STATE = Path("state")
FILE = STATE / "audit.jsonl"


def written(count=4):
    for number in range(count):
        record(STATE, "backup", f"folder-{number}", number=number, state=Path("ü"))
    return FILE.read_bytes().splitlines(keepends=True)


def test_a_line_has_the_kernels_account_and_a_hash_that_the_manuals_recipe_gives(monkeypatch):
    monkeypatch.setenv("USER", "mallory")
    monkeypatch.setenv("SUDO_USER", "alice")
    previous = ""
    for line in map(json.loads, written()):
        assert (line["account"], line["claimed_sudo_user"]) == (pwd.getpwuid(os.geteuid()).pw_name, "alice")
        assert (line["previous"], line["time"][-6:]) == (previous, "+00:00")
        previous = line.pop("hash")
        assert previous == hashlib.sha256(json.dumps(line, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (STATE, FILE)] == [0o700, 0o600]


@pytest.mark.parametrize(
    "change",
    [
        lambda a, b, c, d: [a, c, d],
        lambda a, b, c, d: [b, c, d],
        lambda a, b, c, d: [a, c, b, d],
        lambda a, b, c, d: [a, b, b, c, d],
        lambda a, b, c, d: [a, b.replace(b"folder-1", b"folder-9"), c, d],
        lambda a, b, c, d: [a, b, c, d.replace(b"backup", b"restore")],
        lambda a, b, c, d: [a, b[:50] + b"\n", c, d],
        lambda a, b, c, d: [a, b"[]\n", c, d],
    ],
)
def test_an_edit_or_a_deletion_shows_also_after_later_lines(change):
    FILE.write_bytes(b"".join(change(*written())))
    record(STATE, "later")
    assert read_trail(STATE).problems


@pytest.mark.parametrize("lost", [1, 2, 100])
def test_the_chain_passes_over_a_line_that_a_crash_cut_short(lost):
    FILE.write_bytes(b"".join(written())[:-lost])
    record(STATE, "later")
    entries, problems, torn = read_trail(STATE)
    assert (len(entries), problems, torn) == ((5, [], []) if lost == 1 else (4, [], [4]))


def test_several_writers_make_one_chain():
    with ThreadPoolExecutor(8) as threads:  # each opens the file anew, so its lock is that of a separate process
        list(threads.map(lambda number: record(STATE, "backup", number), range(40)))
    entries, problems, torn = read_trail(STATE)
    assert (sorted(int(entry["object"]) for entry in entries), problems, torn) == (list(range(40)), [], [])


def test_a_line_that_cannot_be_written_is_never_lost_in_silence(caplog):
    FILE.mkdir(parents=True)
    with raises("trail-unwritable", str(FILE)):
        record(STATE, "backup")
    record_or_warn(STATE, "stop", "run")
    assert len(logged(caplog, "trail-unwritable")) == 1


def test_root_creates_the_trail_for_the_account_that_owns_the_state():
    require(os.geteuid() == 0, "needs root")
    STATE.mkdir()
    os.chown(STATE, 65534, 65534)
    record(STATE, "approve")
    assert FILE.stat().st_uid == 65534
