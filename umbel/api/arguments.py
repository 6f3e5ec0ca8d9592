"""Types and checks of the arguments that several public functions share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from umbel.common.errors import UsageError

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None  # with dotted keys, as `--set` has


def require_page_name(out: PathLike) -> None:
    """Refuse an output path that is not an HTML file, so that a page never overwrites another kind of file."""
    if Path(out).suffix.lower() not in (".html", ".htm") or Path(out).is_dir():
        raise UsageError(f"--out {out}: name a file that ends in .html.", code="not-a-page-name")
