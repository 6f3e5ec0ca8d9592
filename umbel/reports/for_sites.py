"""What a real site is told of a study, in its model card and its model's file: totals, and nothing of another site."""

from pathlib import Path

import safetensors.torch

from umbel.statistics.cohort.models import Cohort
from umbel.statistics.regression.fit import FIT_NOTE, Fit, fit_in
from umbel.tasks.models import read_notes

_LEAST_SITES = 3  # with fewer, a site would get another's figures by taking its own from the totals


def hides_each_site(sites: list[str]) -> bool:
    """Return whether totals over these sites may be shown to any one site."""
    return len(sites) >= _LEAST_SITES


def cohort_for_sites(cohort: Cohort | None) -> Cohort | None:
    """Return the cohort's size, and its outcomes unless a few patients have one.

    Table 1 stays at the coordinator, since it may be by site and has small counts of missing cells.
    """
    if cohort is None or cohort.problem or not hides_each_site(cohort.sites):
        return None
    has_small_cell = any(0 < count < cohort.least for count in cohort.outcomes.values())
    return Cohort(rows=cohort.rows, patients=cohort.patients, outcomes={} if has_small_cell else cohort.outcomes)


def fit_for_sites(fit: Fit) -> Fit:
    """Return the fit without the sites' names, their reasons to decline, and its counts of events, which may be few."""
    declined = [f"{len(fit.declined)} site(s) declined, and are not in the fit."] if fit.declined else []
    changes = {
        "sites": [],
        "declined": {},
        "notes": [*declined, *fit.notes],
        "estimates": fit.estimates.model_copy(update={"events": []}),
        "complete_cases": fit.complete_cases and fit.complete_cases.model_copy(update={"events": []}),
    }
    return fit.model_copy(update=changes)


def model_for_sites(path: Path) -> bytes:
    """Return the bytes of a model's file, with `fit_for_sites` in place of any fit."""
    notes = read_notes(path)
    if (fit := fit_in(notes)) is None:
        return path.read_bytes()
    notes[FIT_NOTE] = fit_for_sites(fit).model_dump_json()
    return safetensors.torch.save(safetensors.torch.load_file(path), notes)
