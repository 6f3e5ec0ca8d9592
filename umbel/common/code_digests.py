"""Telling a user's code from installed libraries, and taking digests of it."""

import hashlib
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

PACKAGE = Path(__file__).parents[1]
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib")] + [PACKAGE]
# Packages also come from outside this environment: from `pip install --user`, the system, or a cluster's modules.
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})


def is_library(file: str) -> bool:
    """Return whether a source file belongs to Python, to an installed package or to Umbel, and not to the user."""
    path = Path(file)
    return not _PACKAGE_FOLDERS.isdisjoint(path.parts) or any(map(path.is_relative_to, _LIBRARIES))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and the code of every function, lambda and comprehension defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def short_digest(parts: Any) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of a sequence of byte strings."""
    total = hashlib.sha256()
    for part in parts:
        total.update(len(part).to_bytes(8, "little") + part)
    return total.hexdigest()[:16]
