from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.errors import raises
from umbel.common.storage.files import safe_name, write_atomic
from umbel.common.storage.state import dump_tensors, load_state, save_state

PATH = Path("state.safetensors")


def test_a_tree_keeps_its_values_and_dtypes():
    tensor = torch.tensor([[1.5, 2.5]], dtype=torch.bfloat16)
    save_state(PATH, {"a": [tensor, tensor, None], "b": {"raw": b"\0\1", "empty": b"", "n": 3}}, version=1)
    state = load_state(PATH, version=1)
    assert state["b"] == {"raw": b"\0\1", "empty": b"", "n": 3}
    torch.testing.assert_close(state["a"], [tensor, tensor, None], rtol=0, atol=0)


@pytest.mark.parametrize("damage", [lambda raw: raw[:-3], lambda raw: raw[:-1] + b"\x55", lambda raw: b""])
def test_a_damaged_file_is_named(damage):
    save_state(PATH, {"a": torch.ones(4)}, version=1)
    PATH.write_bytes(damage(PATH.read_bytes()))
    with raises("damaged-file", PATH.name):
        load_state(PATH, version=1)


def test_a_newer_format_is_refused():
    save_state(PATH, {}, version=2)
    with raises("newer-format", PATH.name):
        load_state(PATH, version=1)


def test_a_sites_name_cannot_leave_its_folder():
    names = ["..", ".", "a/b", "a%2Fb", "../../x"]
    assert len({safe_name(name) for name in names}) == len(names)
    assert all(Path("root", safe_name(name)).resolve().parent == Path("root").resolve() for name in names)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "int64", "float16", "bfloat16", "float64", "complex64"])
def test_the_safetensors_library_reads_what_is_written_in_pieces(dtype):
    matrix = torch.arange(15).view(3, 5).to(getattr(torch, dtype))
    tensors = {"turned": matrix.T, "tied": matrix, "again": matrix, "one": matrix[1, 2], "none": matrix[:0]}
    tensors |= {"odd é": torch.ones(3, dtype=torch.uint8), "wide": torch.ones(1, dtype=torch.float64)}
    write_atomic(PATH, dump_tensors(tensors))
    torch.testing.assert_close(load_file(PATH), tensors, rtol=0, atol=0)
