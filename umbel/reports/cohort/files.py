"""The files that describe a cohort: cohort.json, baseline.csv, survival.csv and survival.svg."""

from itertools import zip_longest
from pathlib import Path

from umbel.common.storage.files import csv_text, write_atomic
from umbel.common.storage.run_status import read_result
from umbel.reports.cohort.plot import survival_svg
from umbel.reports.cohort.tables import baseline_table
from umbel.statistics.cohort.models import COHORT_FORMAT, Cohort

COHORT_TABLES = ("baseline.csv", "survival.csv", "survival.svg")  # every name that `cohort_files` can return
_NAME = "cohort.json"
_CURVE_COLUMNS = ("at_risk", "events", "censored", "survival", "lower", "upper")


def read_cohort(folder: Path) -> Cohort | None:
    """Return the cohort that a run folder holds, or None if it holds none."""
    return read_result(folder / _NAME, Cohort, COHORT_FORMAT)


def write_cohort(cohort: Cohort, folder: Path) -> None:
    """Write a cohort to a run folder. cohort.json comes last, so a folder that has it has the other files too."""
    write_cohort_tables(cohort, folder)
    write_atomic(folder / _NAME, cohort.model_dump_json().encode() + b"\n")


def write_cohort_tables(cohort: Cohort, folder: Path, *, prefix: str = "") -> None:
    """Write the `cohort_files` into a folder, with `prefix` before each name."""
    for name, text in cohort_files(cohort).items():
        write_atomic(folder / f"{prefix}{name}", text.encode(errors="replace"))


def cohort_files(cohort: Cohort) -> dict[str, str]:
    """Return the text of baseline.csv and, in a study of survival, of survival.csv and survival.svg, by those names."""
    if cohort.problem:
        return {}
    header, rows = baseline_table(cohort)
    files = {"baseline.csv": csv_text([header, *rows])}
    if survival := cohort.survival:
        points = [
            (curve.group, *point)
            for curve in survival.curves
            for point in zip_longest(curve.times, *(getattr(curve, name) for name in _CURVE_COLUMNS))
        ]
        files["survival.csv"] = csv_text([("group", "time", *_CURVE_COLUMNS), *points])
        files["survival.svg"] = survival_svg(survival, cohort.by)
    return files
