from pathlib import Path

import pytest

from tests.support.errors import raises
from umbel.privacy.accounting import Release
from umbel.privacy.ledger import Charge, Cost, Ledger, LedgerError

PATH, HEAD = Path("ledger.jsonl"), Path("ledger.head")


def charged():
    ledger = Ledger(PATH)
    ledger.charge([Charge("run-a", "site", "1", Cost(1.0, 0.1)), Charge("run-a", "site", "2", Cost(1.0, 0.1))])
    ledger.charge([Charge("run-b", "site", "1", Cost(2.0, 0.5))])
    return ledger


def test_charges_outlive_the_process_and_a_repeat_is_free():
    charged()
    ledger = charged()
    assert ledger.spent() == {Release(1.0, 0.1): 2, Release(2.0, 0.5): 1}
    assert ledger.spent("site", run="run-b") == {Release(2.0, 0.5): 1}


def test_two_processes_see_each_others_charges():
    first, second = charged(), Ledger(PATH)
    second.charge([Charge("run-c", "site", "1", Cost(1.0, 0.1))])
    first.charge([Charge("run-d", "site", "1", Cost(1.0, 0.1))])
    assert first.spent().total() == Ledger(PATH).spent().total() == 5


def test_a_tail_torn_by_a_crash_is_dropped():
    charged()
    PATH.write_bytes(PATH.read_bytes() + b'{"run": "ru')
    Ledger(PATH).charge([Charge("run-c", "site", "1", Cost(1.0, 0.1))])
    assert Ledger(PATH).spent().total() == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda: PATH.write_bytes(b""),
        lambda: PATH.write_bytes(b"".join(PATH.read_bytes().splitlines(True)[:2])),
        lambda: PATH.write_bytes(PATH.read_bytes().replace(b"2.0", b"9.0")),
        lambda: PATH.unlink(),
        lambda: HEAD.unlink(),
        lambda: HEAD.write_text("[]"),
    ],
    ids=["emptied", "cut", "edited", "deleted", "headless", "bad-head"],
)
def test_a_damaged_ledger_never_starts_from_zero(damage):
    opened = charged()
    damage()
    with raises("corrupt-ledger", PATH.name, kind=LedgerError):
        Ledger(PATH)
    with raises("corrupt-ledger", PATH.name, kind=LedgerError):
        opened.charge([Charge("run-c", "site", "1", Cost(1.0, 0.1))])
