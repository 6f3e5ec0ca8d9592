"""Umbel's way of joining an array's chunks, against Flower's own way of cutting them."""

import numpy as np
from flwr.app import Array
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from umbel.transport.flower.arrays import join_chunks_once


def test_an_array_of_many_chunks_of_which_some_are_equal_arrives_whole(monkeypatch):
    monkeypatch.setattr(Array, "inflate", vars(Array)["inflate"])  # so that it is put back
    join_chunks_once()
    values = np.random.default_rng(0).integers(256, size=31 << 20, dtype=np.uint8)
    values[6 << 20 : 22 << 20] = 0
    array = Array(values)
    contents = {key: each.deflate() for key, each in get_all_nested_objects(array).items()}
    assert 3 < len(contents) < 1 + len(array.slice_array())
    assert np.array_equal(inflate_object_from_contents(array.object_id, contents).numpy(), values)
