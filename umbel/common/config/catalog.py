"""Finding algorithms, codecs, aggregators and tasks by name."""

import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

from umbel.common.config.given import unlisted
from umbel.common.config.schema import OpenSection
from umbel.common.config.settings import Settings, parse, suggest
from umbel.common.errors import UsageError

MOVE_TO_A_FILE = "Move the class from the script or notebook into a module, and name it as module:Class."


class Plugin(Settings):
    """A component that an experiment picks by name, such as a codec. Its fields are its keys in the experiment file."""

    name: ClassVar[str]

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise UsageError(
                f"{type(self).__name__} can't set self.{name}: each process builds its own from the settings. "
                "Work it out in a functools.cached_property.",
                code="sets-attribute",
            )
        super().__setattr__(name, value)


P = TypeVar("P", bound=Plugin)


class Catalog(Generic[P]):
    """Finds the plug-ins of one kind, such as the codecs, by the name that an experiment gives.

    A name is built in, installed, or of the form `module:Class`. Every subclass of `base` that sets `name` in a module
    of `package` is built in. Other packages install theirs as entry points, in a group such as `umbel.codecs`. A name
    that is both built in and installed is refused, since either choice could silently run the wrong code. `key` is the
    config key that holds the name, and `modules` limits the search to those of the package's modules.
    """

    def __init__(self, base: type, package: str, *, key: str, modules: Sequence[str] | None = None) -> None:
        self._modules = modules
        self._base = base
        self._package = package
        self._key = key

    @cached_property
    def builtin(self) -> dict[str, type[P]]:
        """All the built-in plug-ins by name. This imports every one of them, and the libraries that they use."""
        found = {name: kind for module in self._module_names for name, kind in self._defined_in(module).items()}
        return dict(sorted(found.items()))

    def find_builtin(self, name: str) -> type[P] | None:
        """Return the built-in plug-in of this name, or None.

        If the plug-in's module is named after it, the other plug-ins are not imported. A run on images then doesn't
        wait for the libraries of the other tasks.
        """
        if ":" in name:
            return None
        module = name.replace("-", "_")
        namesake = self._defined_in(module).get(name) if module in self._module_names else None
        return namesake or self.builtin.get(name)

    def is_builtin(self, kind: type) -> bool:
        """Return whether `kind` is one of the built-in plug-ins itself, and not a user's class or subclass."""
        in_package = kind.__module__.startswith(f"{self._package}.")
        return in_package and "name" in vars(kind) and self.find_builtin(vars(kind)["name"]) is kind

    def name_in(self, config: OpenSection) -> str:
        return getattr(config, self._key)

    def knows(self, config: OpenSection) -> bool:
        """Return whether `config` names a built-in or installed plug-in or a class. No user's code is imported."""
        name = self.name_in(config)
        return ":" in name or self.find_builtin(name) is not None or name in self._installed().names

    def find(self, config: OpenSection, *, section: str) -> type[P]:
        """Return the plug-in class that `config` names. `section` is the config section's name, for error messages."""
        name = self.name_in(config)
        where = f"{section}.{self._key} = {name!r}"
        if ":" in name:
            return self._import(name, where)
        installed = self._installed()
        if kind := self.find_builtin(name):
            if name in installed.names:
                raise UsageError(
                    f"{where} is ambiguous: Umbel has that name built in, and an installed package gives it to "
                    f"{installed[name].value}. Rename that package's entry point, or write {installed[name].value!r} "
                    f"for its class or '{kind.__module__}:{kind.__name__}' for Umbel's.",
                    code="ambiguous-name",
                )
            return kind
        if name not in installed.names:
            hint = suggest(name, [*self.builtin, *installed.names])
            raise UsageError(f"{where} is unknown. {hint}", code="unknown-plugin")
        return self._import(installed[name].value, where)

    def build(self, config: OpenSection, *, section: str) -> P:
        """Return the plug-in that `config` names, with the section's remaining keys as its settings."""
        kind = self.find(config, section=section)
        return parse(kind, config.options, section=section, beside=type(config).model_fields)

    @cached_property
    def _module_names(self) -> Sequence[str]:
        if self._modules is not None:
            return self._modules
        return [info.name for info in pkgutil.iter_modules(importlib.import_module(self._package).__path__)]

    def _defined_in(self, module: str) -> dict[str, type[P]]:
        """Import one of the package's modules, and return the named plug-ins that it holds."""
        members = vars(importlib.import_module(f"{self._package}.{module}")).values()
        named: list[Any] = [each for each in members if isinstance(each, type) and "name" in vars(each)]
        return {vars(kind)["name"]: kind for kind in named if issubclass(kind, self._base)}

    def _installed(self) -> EntryPoints:
        return _entry_points(f"umbel.{self._package.rpartition('.')[2]}", tuple(sys.path))

    def _import(self, name: str, where: str) -> type[P]:
        module, _, attribute = name.partition(":")
        try:
            kind = unlisted(name) or getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
            remedy = MOVE_TO_A_FILE if module == "__main__" else "Install it, or set import_path."
            if isinstance(error, AttributeError) and error.obj is sys.modules.get(module) and module != "__main__":
                remedy = suggest(attribute, [name for name, each in vars(error.obj).items() if isinstance(each, type)])
            remedy = _shadowing_remedy(module) or remedy
            raise UsageError(f"{where} can't be imported: {error}. {remedy}", code="plugin-not-importable") from None
        if not (isinstance(kind, type) and issubclass(kind, self._base)):
            raise UsageError(
                f"{where} must be a subclass of umbel.{self._base.__name__}.", code="plugin-of-wrong-class"
            )
        if inspect.isabstract(kind):
            raise UsageError(
                f"{where} must define {', '.join(sorted(vars(kind)['__abstractmethods__']))}.", code="missing-method"
            )
        return cast(type[P], kind)


@cache
def _entry_points(group: str, search_path: tuple[str, ...]) -> EntryPoints:
    """Return a group's entry points. The search reads every installed package, so it is cached for each `sys.path`."""
    return entry_points(group=group)


def import_from(folder: Path | None) -> None:
    """Add `folder` to the end of `sys.path`, so that `module:Class` names can refer to the user's own files there."""
    if folder is not None and str(folder) not in sys.path:
        sys.path.append(str(folder))


def _shadowing_remedy(module: str) -> str:
    """Return advice if two modules on `sys.path` have this name, or else "".

    An installed module then hides the user's own, which explains why the user's class was not found.
    """
    package = module.partition(".")[0]
    found = [PathFinder.find_spec(package, [folder]) for folder in sys.path]
    files = list(dict.fromkeys(os.path.realpath(spec.origin) for spec in found if spec and spec.origin))
    return f"{files[0]} hides {files[-1]}, so give yours another name." if len(files) > 1 else ""
