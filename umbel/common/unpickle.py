"""Reading the pickles that research data sets come in, without running their code."""

import pickle
from typing import IO, Any

_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it would run {module}.{name}, and only arrays and plain values are read")
        return super().find_class(module, name)


def load_arrays(file: IO[bytes]) -> Any:
    """Unpickle plain values and NumPy arrays. Anything else raises `pickle.UnpicklingError`."""
    return _ArraysOnly(file, encoding="latin1").load()
