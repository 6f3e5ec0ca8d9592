"""Self-contained HTML pages. Only a run's public logs go in."""

from umbel.server.report.comparison import compare, write_comparison
from umbel.server.report.single import write_report

__all__ = ["compare", "write_comparison", "write_report"]
