"""A regression's results as a paper has them: the table of ratios and the forest plot."""

from umbel.reports.regression.forest import forest_svg
from umbel.reports.regression.tables import (
    FILES,
    coefficient_section,
    fit_section,
    read_fit,
    why_no_ratios,
    write_fit_files,
)

__all__ = ["FILES", "coefficient_section", "fit_section", "forest_svg", "read_fit", "why_no_ratios", "write_fit_files"]
