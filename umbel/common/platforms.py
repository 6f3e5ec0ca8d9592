"""Refusing an operating system on which Umbel can't keep its files and processes safe."""

import sys

from umbel.common.errors import UsageError


def require_supported_platform() -> None:
    """Raise `UsageError` on Windows, which lacks the file modes, folder syncs and process groups that Umbel relies on.

    This module imports nothing that Windows lacks, so that the refusal comes before any such import fails.
    """
    if sys.platform == "win32":
        raise UsageError(
            "Umbel needs Linux, and doesn't run on Windows itself. Use WSL 2, the Windows Subsystem for Linux: run "
            "`wsl --install`, and then install Umbel inside it.",
            code="unsupported-platform",
        )
