"""Reading the pickles that research data sets come in, without running their code."""

import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np

from umbel.common.errors import UsageError

_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that builds only plain values and NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it would run {module}.{name}, and only arrays and plain values are read")
        return super().find_class(module, name)


def load_arrays(file: IO[bytes]) -> Any:
    """Unpickle plain values and NumPy arrays. Anything else raises `pickle.UnpicklingError`."""
    return _ArraysOnly(file, encoding="latin1").load()


def load_npy(path: Path) -> list[Any]:
    """Return the elements of a `.npy` file of objects, without running any code in it."""
    try:
        with path.open("rb") as file:
            first = np.lib.format.read_magic(file) == (1, 0)
            (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(file)
            return list(load_arrays(file))
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UsageError(f"{path} can't be read: {error}.", code="unreadable-file") from None
