from functools import partial

import pytest

from tests.support.backends import compare_with_plain_loop


@pytest.fixture
def both_ways(monkeypatch):
    return partial(compare_with_plain_loop, monkeypatch)
