"""Digests of the code and the data that a run is made from."""

import ast
import hashlib
import inspect
import logging
import pkgutil
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType
from typing import Any

from umbel.common.code_digests import PACKAGE, is_library, nested_code, short_digest
from umbel.common.config.given import only_here, unlisted
from umbel.common.config.overrides import dotted, is_path_key
from umbel.common.config.schema import Config
from umbel.experiment import stage_names

logger = logging.getLogger(__name__)

_LARGE_BYTES = 2 << 30  # data that is larger is known by its files' sizes and times, and isn't read
_NOT_DATA = ("import_path", "task.cache_path")
_as_loaded: dict[str, tuple[ModuleSpec | None, str]] = {}
_warn_once = cache(logger.warning)


@cache
def umbel_digest() -> str:
    """Return a digest of Umbel's own source files, which tells apart runs from different versions."""
    return short_digest(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))


def own_code(config: Config) -> dict[str, str]:
    """Return a digest of each module that the experiment names as `module:Class`, and of the user's code it imports."""
    names = [name for name in stage_names(config) if ":" in name]
    found = {name: code_digest(name) for name in names if only_here(name)}
    due = [name.partition(":")[0] for name in names if not only_here(name)]
    while due:
        if (module := due.pop()) not in found:
            found[module] = code_digest(module)
            due += _own_imports(module)
    return dict(sorted(found.items()))


def _own_imports(module: str) -> Iterator[str]:
    """Yield the user's modules that a module's source imports, within functions too. Libraries are left out."""
    if (spec := _own_spec(module)) is None:
        return
    for node in ast.walk(ast.parse(Path(spec.origin or "").read_bytes())):
        if isinstance(node, ast.Import):
            yield from filter(_own_spec, (alias.name for alias in node.names))
        elif isinstance(node, ast.ImportFrom) and (spec.parent or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), spec.parent)
            yield from filter(_own_spec, [base, *(f"{base}.{alias.name}" for alias in node.names)])


def _own_spec(module: str) -> ModuleSpec | None:
    """Return the spec of a module of the user's, without importing any library to find out."""
    parts = module.split(".")
    spec = None
    for count in range(1, len(parts) + 1):
        if spec and spec.submodule_search_locations is None:
            return None
        try:
            spec = find_spec(".".join(parts[:count]))
        except (ImportError, ValueError):
            return None
        if spec is None or is_library(spec.origin or next(iter(spec.submodule_search_locations or ()), "")):
            return None
    return spec if spec and (spec.origin or "").endswith(".py") else None


def code_digest(name: str) -> str:
    """Return the digest of a module, or of a `module:Class` that has no file of its own, as it would run now."""
    try:
        if ":" in name:
            return short_digest(_compiled(unlisted(name) or pkgutil.resolve_name(name), set()))
        spec = find_spec(name)
        on_disk = short_digest(Path(spec.origin).read_bytes().splitlines()) if spec and spec.origin else ""
    except (ImportError, AttributeError, OSError, ValueError):
        return ""
    if name not in sys.modules:
        return on_disk
    if name not in _as_loaded or _as_loaded[name][0] is not spec:  # a reload gives a new spec
        _as_loaded[name] = spec, on_disk
    if _as_loaded[name][1] != on_disk:
        _warn_once(f"The module {name} was edited after this process had loaded it, so its old code runs. Reload it.")
    return _as_loaded[name][1]


class DataDigests:
    """Digests of the data files that experiments name. Each file or folder is read only once."""

    def __init__(self, out: Path) -> None:
        """Start with no files hashed. The output folder `out` is never hashed, even if it lies in a data folder."""
        self._out = out.resolve()
        self._known: dict[str, str] = {}

    def of(self, config: Config) -> dict[str, str]:
        """Return a digest for each of the experiment's keys that names a file or a folder."""
        keys = dotted(config.table()).items()
        paths = {key: value for key, value in keys if is_path_key(key.rpartition(".")[2]) and key not in _NOT_DATA}
        for path in set(paths.values()) - self._known.keys():
            self._known[path] = short_digest(self._contents(Path(path)))
        return {key: self._known[path] for key, path in paths.items()}

    def _contents(self, root: Path) -> Iterator[bytes]:
        """Yield the name and the hash of each file under `root`, or for large data each file's size and time."""
        files = self._files(root, set())
        sizes = {file: file.stat() for file in files}
        is_large = sum(each.st_size for each in sizes.values()) > _LARGE_BYTES
        for file, found in sizes.items():
            yield bytes(file.relative_to(root))
            if is_large:
                yield f"{found.st_size} {found.st_mtime_ns}".encode()
            else:
                with file.open("rb") as content:
                    yield hashlib.file_digest(content, "sha256").digest()

    def _files(self, path: Path, seen: set[Path]) -> Iterator[Path]:
        """Yield the files under `path` in a fixed order, without hidden files and without following a link twice."""
        if path.is_file():
            yield path
        elif path.is_dir() and (real := path.resolve()) not in seen and real != self._out:
            seen.add(real)
            for inner in sorted(path.iterdir()):
                if not inner.name.startswith((".", "__pycache__")):
                    yield from self._files(inner, seen)


def _compiled(thing: Any, seen: set[int]) -> Iterator[bytes]:
    """Yield the bytecode of a class or a function, and of what it uses from its own module."""
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if inspect.isclass(thing):
        for kind in (kind for kind in thing.__mro__ if kind.__module__ == thing.__module__):
            for member in vars(kind).values():
                yield from _compiled(getattr(member, "func", None) or getattr(member, "__func__", member), seen)
    elif inspect.isfunction(thing):
        for code in nested_code(thing.__code__):
            constants = [each for each in code.co_consts if not isinstance(each, CodeType | frozenset)]
            yield code.co_code + repr((constants, code.co_names)).encode()
            for used in map(thing.__globals__.get, code.co_names):
                if isinstance(used, int | float | str):
                    yield repr(used).encode()
                elif getattr(used, "__module__", None) == thing.__module__:
                    yield from _compiled(used, seen)
