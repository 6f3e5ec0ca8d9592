from functools import partial

import pytest

from tests.support.both_ways import compare_with_plain_loop


@pytest.fixture
def both_ways(monkeypatch):
    return partial(compare_with_plain_loop, monkeypatch)
