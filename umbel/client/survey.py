"""A site's answers about its table: its statistics, as far as its policy lets them leave."""

import numpy as np

from umbel.client.policy import least_sizes
from umbel.client.policy.identity import pinned_roster
from umbel.client.policy.refusal import Refusal
from umbel.client.records.descriptions import without_small_changes
from umbel.client.secure import participant_of
from umbel.client.settings import RuntimeSettings
from umbel.common.config.plans import for_all_sites
from umbel.common.config.schema import Plan
from umbel.common.errors import WireError
from umbel.common.failures import DataError, Failure
from umbel.common.wire.binary import Reader
from umbel.common.wire.frames import Instruction, Reply
from umbel.common.wire.survey import Question, Step
from umbel.data.tables import totals
from umbel.data.tables.summary import Column, Description, summarise
from umbel.metrics.site_scores import patients_of
from umbel.privacy.secure_sum.masks import Block, Residues
from umbel.privacy.secure_sum.messages import read_round_keys
from umbel.privacy.secure_sum.participant import InputRequest
from umbel.tasks.context import build_task
from umbel.tasks.survey import checked_rows, shares_of, table_task

_MOST_CELLS = 200


def answer_survey(
    plan: Plan, settings: RuntimeSettings, site: str, instruction: Instruction, question: Question
) -> Reply:
    if plan.privacy.on:
        raise Refusal("privacy.unit: statistics have no noise, so a private study gets none; set task.ranges")
    if plan.clients.split != "folds" and not settings.pooled:
        raise Refusal("clients.split: a stored run has its statistics already")
    if not settings.policy.allows("statistics"):
        raise Refusal("policy.figures: this site tells no statistics; set task.public=true, with task.ranges")
    if not plan.secure_aggregation.enabled:
        if question.step is not Step.DESCRIBE:
            raise Refusal("that step is for secure aggregation, and this survey has none")
        return _told(Description(site=site, columns=_columns(plan, settings, site)))
    columns = _columns(plan, settings, site) if question.step in (Step.DESCRIBE, Step.TOTALS) else []
    with participant_of(for_all_sites(plan), settings, site) as participant:
        if question.step is Step.DESCRIBE:
            roster = pinned_roster(settings.policy)
            keys = {"card": participant.signed_keys().encode().hex(), "roster": roster.fingerprint if roster else ""}
            return _told(Description(site=site, columns=totals.outline(columns), **keys))
        if question.step is not Step.TOTALS:
            steps = {Step.KIT: participant.round_keys, Step.AGREE: participant.agree, Step.UNMASK: participant.unmask}
            return Reply(payload=steps[question.step](instruction, question.rest))
        reader = Reader(question.rest)
        shown = bytes(reader.sized())
        try:
            integers = totals.pack(columns, Description.model_validate_json(shown).columns)
        except ValueError:
            raise WireError("its list of columns can't be read") from None
        request = InputRequest(instruction, 1, read_round_keys(reader), [shown])
        return Reply(payload=participant.mask(request, Residues([Block(len(integers), 64)], [integers])))


def _columns(plan: Plan, settings: RuntimeSettings, site: str) -> list[Column]:
    """Describe all the site's rows. The difference of two descriptions of chosen rows would be a patient's record."""
    task = table_task(build_task(plan, settings.task))
    data = checked_rows(task, task.all_rows())
    if not settings.pooled and data.providers is None and not task.one_row_per_patient:
        raise DataError(
            f"{type(task).__name__}.rows names no patients, so the least sizes would count rows. Give Data.providers, "
            "or set task.one_row_per_patient = true in site.toml.",
            Failure.PATIENTS_UNKNOWN,
        )
    rows = shares_of(data, plan).get(site, np.arange(0)) if settings.pooled else np.arange(len(data))
    patients = patients_of(data, rows)
    least = settings.policy.min_cell_size
    if least_sizes.count(patients) < least:
        return []
    identifiers = task.identifier_columns(data)
    columns = summarise(data.examples.iloc[rows], identifiers, patients=patients, least=least, most=_MOST_CELLS)
    if plan.clients.folds_path is None or least == 1:
        return columns
    path = settings.state_path / "described" / plan.clients.folds_path.with_suffix(".safetensors").name
    return without_small_changes(path, columns, data, least)


def _told(description: Description) -> Reply:
    return Reply(payload=description.model_dump_json().encode())
