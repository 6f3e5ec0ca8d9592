"""The types of arguments that several functions share."""

import os
from collections.abc import Mapping
from typing import Any

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None  # with dotted keys, as `--set` has
