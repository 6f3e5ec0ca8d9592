"""The module in which `umbel/__init__.py` looks up `report` and `sweep`."""

from umbel.api.reporting import report
from umbel.studies.sweep import sweep

__all__ = ["report", "sweep"]
