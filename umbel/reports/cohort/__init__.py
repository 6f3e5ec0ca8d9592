"""A cohort's files, its tables as rows of text, and its Kaplan-Meier plot."""

from umbel.reports.cohort.files import cohort_files, read_cohort, write_cohort, write_cohort_tables
from umbel.reports.cohort.plot import survival_svg
from umbel.reports.cohort.tables import (
    at_risk_table,
    baseline_notes,
    baseline_table,
    cohort_sections,
    median_table,
    survival_notes,
)

__all__ = [
    "at_risk_table",
    "baseline_notes",
    "baseline_table",
    "cohort_files",
    "cohort_sections",
    "median_table",
    "read_cohort",
    "survival_notes",
    "survival_svg",
    "write_cohort",
    "write_cohort_tables",
]
