import os

import numpy as np
import pytest

from umbel.common.storage.spill import SpillFile
from umbel.common.storage.streams import StoredStream


@pytest.fixture
def short_reads(monkeypatch):
    """Make every positioned read stop after 7 bytes, as Linux stops one after 2 GiB."""
    pread, preadv = os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda file, count, offset: pread(file, min(count, 7), offset))
    monkeypatch.setattr(os, "preadv", lambda file, views, offset: preadv(file, [views[0].cast("B")[:7]], offset))


@pytest.mark.usefixtures("short_reads")
@pytest.mark.parametrize("rows", [slice(None), slice(1, 4), slice(2, 2)])
def test_rows_are_read_whole_however_little_one_read_gives(rows):
    spill = SpillFile(None)
    spill.put(np.ones(3, np.uint8))
    array = np.arange(1, 31, dtype=np.float32).reshape(5, 3, 2)
    np.testing.assert_array_equal(spill.put(array)[rows], array[rows], strict=True)


@pytest.mark.usefixtures("short_reads")
def test_a_streams_examples_are_read_whole_however_little_one_read_gives():
    examples = [{"text": "word " * count} for count in range(4)]
    assert list(StoredStream(iter(examples))) == examples


def test_a_file_that_ends_early_is_an_error():
    spill = SpillFile(None)
    spilled = spill.put(np.ones(8))
    spill.file.truncate(60)
    with pytest.raises(OSError, match=str(spill.folder)):
        spilled[:]
