"""The settings that a run began with at a site. They are stored, and deleted, together with the run's states."""

import json
import secrets
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from umbel.client.policy.refusal import Refusal
from umbel.client.records.plans import StoredPlans
from umbel.client.settings import RuntimeSettings
from umbel.common.config.overrides import dotted, is_path_key
from umbel.common.config.schema import Plan
from umbel.common.errors import UsageError
from umbel.common.storage.files import PRIVATE, make_folder, write_atomic
from umbel.common.storage.migrations.sites import upgrade_run_record
from umbel.privacy.admission import secret_noise_cost
from umbel.privacy.units import privacy_of
from umbel.tasks.splits.folds import Folds

RECORD_FORMAT = 2
# The sections of a plan that say what a stored state is.
_BINDING = ("privacy", "uplink", "downlink", "algorithm", "query", "secure_aggregation")
# The keys of a site's own file that say who a patient is, and so which records a run holds out.
_PATIENT_KEYS = ("provider_column", "providers", "user_column")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The contents of a site's runs/RUN/run.json, which stops a run from going on under other settings.

    Attributes:
        settings: The plan's keys that give the run's stored states their meaning.
        secret: Seeds the draw of the holdout, where that must be secret and the site has no folds.
        reading: How the site identified its patients and assigned them to folds, if that was recorded.
    """

    settings: dict[str, Any]
    secret: str = ""
    reading: dict[str, Any] | None = None

    @classmethod
    def open(cls, site: RuntimeSettings, plan: Plan) -> Self:
        """Return the run's record, and make it if there is none. Refuse other settings than the run began with."""
        path = site.state_path / "runs" / plan.run / "run.json"
        if not path.exists():
            make_folder(path.parent)
            with FileLock(path.with_suffix(".lock")):  # a simulation's workers must all get the same secret
                if not path.exists():
                    record = cls._first(site, plan, has_states=any(path.parent.glob("*/*.safetensors")))
                    write_atomic(path, json.dumps({"format": RECORD_FORMAT, **asdict(record)}).encode(), mode=PRIVATE)
        record = cls._read(path)
        if key := _first_changed_key(record.settings, _binding(plan)):
            raise Refusal(
                f"this site holds state of this run id that was made under another {key}", code="run-id-taken"
            )
        if record.reading is not None and (key := _first_changed_key(record.reading, _reading(site, plan))):
            raise Refusal(
                f"{key} has changed at this site, so the run would be tested on patients that it has trained on; "
                "restore it, or start a new run",
                code="patients-regrouped",
            )
        return record

    @classmethod
    def _first(cls, site: RuntimeSettings, plan: Plan, *, has_states: bool) -> Self:
        if has_states:  # states without a record: rebuild it from the stored plans
            return cls(settings=_stored_binding(site, plan))
        secret = secrets.token_hex(32) if site.policy.strict else privacy_of(plan).holdout_secret()
        return cls(settings=_binding(plan), secret=secret, reading=_reading(site, plan))

    @classmethod
    def _read(cls, path: Path) -> Self:
        try:
            fields = upgrade_run_record(json.loads(path.read_bytes()))
            if fields.pop("format") > RECORD_FORMAT:
                raise UsageError(f"{path} is from a newer Umbel. Upgrade Umbel to open it.", code="newer-format")
            return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is damaged ({error!r}). Restore it from a copy.", code="damaged-file") from None


def _binding(plan: Plan) -> dict[str, Any]:
    keys = dotted(plan.model_dump(mode="json", include=set(_BINDING)))
    return {key: value for key, value in keys.items() if not is_path_key(key.rpartition(".")[2])}


def _reading(site: RuntimeSettings, plan: Plan) -> dict[str, Any]:
    reading = {f"task.{key}": site.task[key] for key in _PATIENT_KEYS if key in site.task}
    if folds := Folds.of(plan):
        reading["the deal into folds"] = folds.fingerprint
    return reading


def _first_changed_key(before: dict[str, Any], now: dict[str, Any]) -> str:
    return next((key for key in {**now, **before} if now.get(key) != before.get(key)), "")


def _stored_binding(site: RuntimeSettings, plan: Plan) -> dict[str, Any]:
    """Return the settings that a run began with, from the site's stored copies of them, when run.json is missing.

    Refuse the run if the copies disagree, or if there are none and the site adds noise for differential privacy.
    """
    found = [_binding(each) for each in StoredPlans(site.state_path).of_run(plan.run)]
    if not found and secret_noise_cost(plan, site.policy) is None:  # so no old residual can break a guarantee
        return _binding(plan)
    if not found or any(each != found[0] for each in found):
        raise Refusal(
            "this site holds state of this run id, and can't tell which settings it was made under", code="run-id-taken"
        )
    return found[0]
