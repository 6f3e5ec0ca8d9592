"""Reports as self-contained HTML pages, made only from a run's public logs."""

from umbel.server.report.comparison import compare, write_comparison
from umbel.server.report.single import write_report

__all__ = ["compare", "write_comparison", "write_report"]
