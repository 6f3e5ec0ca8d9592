"""The files that describe an exported model: its card, and for a table Table 1, the ratios and the forest plot."""

import logging
from pathlib import Path

from umbel.common.storage.files import csv_rows, write_atomic
from umbel.common.storage.run_status import CARD_NAME
from umbel.reports.card import model_card
from umbel.reports.cohort import read_cohort, write_cohort_tables
from umbel.reports.regression import why_no_ratios, write_fit_files
from umbel.server.folder import RunFolder
from umbel.statistics.regression.fit import Term, fit_in
from umbel.tasks.context import ModelContext

logger = logging.getLogger(__name__)


def describe_export(
    run: RunFolder, context: ModelContext, number_of_round: int | None, site: str | None, folder: Path
) -> None:
    """Add the files that describe the model of `context` to the folder into which the task has exported it."""
    config = run.config()
    notes = context.model_notes
    fit = fit_in(notes)
    write_fit_files(fit, folder)
    if cohort := read_cohort(run.path):
        write_cohort_tables(cohort, folder)
    terms = []
    if reason := why_no_ratios(config, fit):
        logger.warning("%s", reason, extra={"code": "no-ratios"})
        terms = _exported_terms(folder / "coefficients.csv")
    card = model_card(run, config, context.task, number_of_round, notes=notes, terms=terms, site=site)
    write_atomic(folder / CARD_NAME, card.encode(errors="replace"))


def _exported_terms(path: Path) -> list[Term]:
    """Return the coefficients that the task has written, which it does unless the model has adapters."""
    rows = csv_rows(path.read_text(encoding="utf-8")) if path.exists() else []
    fields = ("outcome", "column", "category", "coefficient")
    return [Term.model_validate({name: row[name] for name in fields}) for row in rows]
