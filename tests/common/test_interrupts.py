"""However many Ctrl-Cs come, and whenever they do, run.json ends up telling the truth."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import umbel
from tests.support.runs import blobs, same_bits, simulate, weights
from umbel.common import interrupts
from umbel.common.interrupts import repeated_interrupts_ignored
from umbel.server import ending, loop
from umbel.server.folder import RunFolder

LOCAL = {"simulation.engine": "local"}


@pytest.fixture(autouse=True)
def _default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def ctrl_c_before(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: ctrl_c() or original(*arguments))


def status():
    return RunFolder(Path("run")).status()


@pytest.mark.parametrize("quick", [True, False], ids=["quick", "later"])
@pytest.mark.parametrize("place", [(RunFolder, "ending"), (ending, "describe_guarantee")], ids=lambda place: place[1])
def test_a_second_ctrl_c_leaves_the_run_interrupted_and_resumable(place, quick, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(interrupts, "QUIET_SECONDS", 1000 if quick else 0)
        ctrl_c_before(patched, *place)
        with pytest.raises(KeyboardInterrupt):
            umbel.simulate(blobs(LOCAL), out="run", on_round=ctrl_c)
    assert status()["state"] == "interrupted"
    if quick:
        assert (status()["round"], Path("run/report.html").exists()) == (1, True)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert same_bits(weights(umbel.resume("run").folder), weights(simulate(LOCAL).folder))


@pytest.mark.parametrize("name", ["Trackers", "write_ending"])
def test_a_ctrl_c_just_before_or_after_the_rounds_leaves_the_run_interrupted(name, monkeypatch):
    ctrl_c_before(monkeypatch, loop, name)
    with pytest.raises(KeyboardInterrupt):
        simulate(LOCAL, out="run")
    assert status()["state"] == "interrupted"


def test_a_second_ctrl_c_leaves_a_later_job_interrupted(monkeypatch):
    Path("run").mkdir()
    monkeypatch.setattr(interrupts, "QUIET_SECONDS", 0)
    ctrl_c_before(monkeypatch, RunFolder, "note_end")
    with pytest.raises(KeyboardInterrupt), RunFolder(Path("run")).job("adapt"):
        ctrl_c()
    assert status()["adapt_state"] == "interrupted"


def test_a_programs_own_handler_stays_and_another_thread_sets_none():
    def handler_inside():
        with repeated_interrupts_ignored():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(handler_inside).result() is signal.default_int_handler
    signal.signal(signal.SIGINT, print)
    assert handler_inside() is print
