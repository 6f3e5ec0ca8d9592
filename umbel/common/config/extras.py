"""Importing the optional libraries that only some tasks need."""

import importlib
import sys
from typing import Any

from umbel.common.errors import UsageError


def require(module: str, *, extra: str) -> Any:
    """Import an optional library, or raise a `UsageError` that says which of Umbel's extras to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"This needs {error.name}. In Umbel's folder, run: pip install '.[{extra}]'", code="missing-extra"
        ) from None


def require_datasets() -> Any:
    """Import Hugging Face's `datasets`, or raise a `UsageError` if it is missing or can't work on this Python.

    pyproject.toml can't rule the old version out, since pip must choose it whenever `transformers` is installed too.
    """
    library = require("datasets", extra="datasets")
    if sys.version_info >= (3, 14) and tuple(map(int, library.__version__.split(".")[:2])) < (4, 4):
        raise UsageError(
            f"datasets {library.__version__} doesn't work on Python 3.14 or later, and a newer one conflicts with "
            "transformers. Install Umbel with Python 3.13, or without the extras causal-lm, docvqa and segmentation.",
            code="unusable-library",
        )
    return library
