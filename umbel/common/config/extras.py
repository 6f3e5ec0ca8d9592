"""Importing the optional libraries that only some tasks need."""

import importlib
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
