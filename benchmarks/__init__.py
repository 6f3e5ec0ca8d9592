"""The commands that give the measurements in docs/measured.md."""

import os
from pathlib import Path

# Opacus installs a `benchmarks` package of its own, which would hide this one from the processes that it starts.
os.environ.setdefault("PYTHONPATH", str(Path(__file__).parents[1]))
