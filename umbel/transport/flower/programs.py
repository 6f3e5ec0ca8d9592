"""Runs Flower's SuperNode or SuperLink with Umbel's patches applied, in a process that never imports torch."""

import sys
from importlib import import_module
from importlib.metadata import entry_points

from umbel.common.errors import UsageError
from umbel.transport.flower.patching import changed_flower

_PATCH_MODULES = {"flower-supernode": "supernode", "flower-superlink": "superlink"}


def command(program: str) -> list[str]:
    """Return the command line that starts `program`, "flower-supernode" or "flower-superlink", with the patches."""
    return [sys.executable, "-P", "-m", "umbel.transport.flower.programs", program]


def main() -> None:
    del sys.argv[0]
    try:
        _patch(sys.argv[0])
        sys.exit(entry_points(group="console_scripts")[sys.argv[0]].load()())
    except UsageError as error:
        sys.exit(str(error))  # the command that started this program quotes the end of its log


def _patch(program: str) -> None:
    try:
        import_module("flwr.supercore.logger").console_handler.timestamps = True
        import_module(f"umbel.transport.flower.{_PATCH_MODULES[program]}").apply()
    except ImportError as error:
        raise changed_flower(str(error)) from error


if __name__ == "__main__":
    main()
