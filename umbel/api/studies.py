"""The module in which `umbel/__init__.py` looks up `compare` and `stats`."""

from umbel.api.statistics import stats
from umbel.studies.compare import compare

__all__ = ["compare", "stats"]
