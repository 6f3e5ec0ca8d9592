"""Sequences and shuffles that are never held in memory."""

from collections import Counter

import pytest
from scipy.stats import chisquare

from umbel.common.lazy import LazySequence, Shuffle


@pytest.mark.parametrize("count", [1, 2, 3, 10, 16, 17, 257])
def test_a_shuffle_has_each_number_once_and_can_be_read_backwards(count):
    shuffle = Shuffle(count, 3)
    order = [shuffle.at(position) for position in range(count)]
    assert sorted(order) == list(range(count))
    assert [shuffle.position_of(number) for number in order] == list(range(count))


def test_the_first_numbers_of_a_shuffle_are_spread_evenly_and_stay_as_stored_runs_need_them():
    shuffle = Shuffle(1_000_000, 0, "held-out users")
    first = [shuffle.at(position) for position in range(1000)]
    assert first[:3] == [583572, 234650, 903798]
    for groups in (Counter(each // 100_000 for each in first), Counter(each % 10 for each in first)):
        assert chisquare([groups[each] for each in range(10)]).pvalue > 0.001


def test_a_lazy_sequence_reads_like_a_list():
    squares = LazySequence(4, lambda position: position**2)
    assert (list(squares), squares[-1], squares[1:3], len(squares)) == ([0, 1, 4, 9], 9, [1, 4], 4)
