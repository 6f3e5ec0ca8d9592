"""Runs Flower's SuperNode or SuperLink with Umbel's patches applied, in a process that never imports torch."""

import sys
from importlib import import_module
from importlib.metadata import entry_points

_PATCH_MODULES = {"flower-supernode": "supernode", "flower-superlink": "superlink"}


def command(program: str) -> list[str]:
    """Return the command line that starts `program`, "flower-supernode" or "flower-superlink", with the patches."""
    return [sys.executable, "-P", "-m", "umbel.transport.flower.programs", program]


def main() -> None:
    from flwr.supercore.logger import console_handler

    del sys.argv[0]
    console_handler.timestamps = True
    import_module(f"umbel.transport.flower.{_PATCH_MODULES[sys.argv[0]]}").apply()
    sys.exit(entry_points(group="console_scripts")[sys.argv[0]].load()())


if __name__ == "__main__":
    main()
