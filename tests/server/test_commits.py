import errno
import os
import threading
import time
from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, blobs, same_bits, weights
from umbel.common.storage.run_status import Display
from umbel.server.folder import RunFolder

PLAIN = {"rounds": 4, "evaluate.every": 0}


def committed():
    return RunFolder(Path("run")).checkpoint()["round"]


def in_background(monkeypatch, act):
    """Call `act` before each sync that is not the main thread's."""
    fsync = os.fsync

    def synced(descriptor):
        if threading.current_thread() is not threading.main_thread():
            act()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", synced)


def test_a_round_is_shown_while_its_files_still_wait_for_the_disk(monkeypatch):
    shown, seen = threading.Event(), []
    in_background(monkeypatch, lambda: shown.wait(30))

    def show(record, rounds):
        if record["round"] == 2:
            seen.append(committed())
            shown.set()

    umbel.simulate(blobs(PLAIN), out="run", on_round=Display(show))
    assert (seen, committed()) == ([1], 4)


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({}, lambda callback: callback),
        ({"uplink.codec": "topk"}, Display),
        ({"secure_aggregation.enabled": True}, Display),
        (CLIENT_DP, Display),
    ],
    ids=["a user's callback", "site state", "secure sum", "privacy"],
)
def test_a_round_that_could_be_missed_is_committed_before_anything_follows(changes, kind, monkeypatch):
    in_background(monkeypatch, lambda: time.sleep(0.05))
    seen = []
    umbel.simulate(blobs(PLAIN | changes), out="run", on_round=kind(lambda *_: seen.append(committed())))
    assert seen == [1, 2, 3, 4]


def test_a_checkpoint_takes_its_place_only_after_it_and_its_logs_are_on_the_disk(monkeypatch):
    unsynced, fsync, replace, checked = set(), os.fsync, os.replace, []
    synced_sizes = {}

    def synced(descriptor):
        status = os.fstat(descriptor)
        fsync(descriptor)
        synced_sizes[status.st_ino] = status.st_size

    def replaced(source, target):
        if Path(target).name == "server.safetensors":
            checked.append(Path(source).name)
            for path in (source, *Path("run").glob("*.csv"), "run/metrics.jsonl"):
                status = Path(path).stat()
                if synced_sizes.pop(status.st_ino, None) != status.st_size:
                    unsynced.add(path)
        replace(source, target)

    monkeypatch.setattr(os, "fsync", synced)
    monkeypatch.setattr(os, "replace", replaced)
    umbel.simulate(blobs(PLAIN), out="run", on_round=lambda *_: None)
    assert (len(checked), checked.count(".server.safetensors.partial"), unsynced) == (4, 2, set())


def test_a_sync_that_fails_behind_the_next_round_stops_the_run(monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        in_background(patch, fail)
        with raises("disk-failed", "No space left", "round 1", kind=umbel.RunError):
            umbel.simulate(blobs(PLAIN), out="run")
    assert committed() == 1
    assert same_bits(weights(umbel.resume("run").folder), weights(umbel.simulate(blobs(PLAIN)).folder))
