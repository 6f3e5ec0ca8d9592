"""Reports as self-contained HTML pages, made only from a run's public logs."""

from umbel.reports.comparison import compare, write_comparison
from umbel.reports.single import write_report

__all__ = ["compare", "write_comparison", "write_report"]
