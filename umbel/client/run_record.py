"""What a site has settled for a run. It lies with the run's states, so that neither outlives the other."""

import json
import secrets
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from umbel.client.refusal import Refusal
from umbel.common.config.overrides import dotted, is_path_key
from umbel.common.config.schema import Plan
from umbel.common.errors import UsageError
from umbel.common.storage.files import PRIVATE, write_atomic
from umbel.privacy.units import privacy_of

RECORD_FORMAT = 1
# The sections of a plan that say what a stored state is.
_BINDING = ("privacy", "uplink", "downlink", "algorithm", "secure_aggregation")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The contents of a site's runs/RUN/run.json."""

    settings: dict[str, Any]  # those that the run's states were made under
    secret: str = ""  # keys the draw of the holdout at a strict site
    adopted: bool = False  # whether the run began under an Umbel that kept no record
    told: dict[str, Any] | None = None  # the terms in its last greeting, or None if that coordinator didn't ask

    @classmethod
    def open(cls, state: Path, plan: Plan, *, strict: bool) -> Self:
        """Return the run's record, and make it if there is none. Refuse a plan with other settings than the run's."""
        path = _path(state, plan)
        settings = _binding(plan.model_dump(mode="json"))
        if path.exists():
            record = cls._read(path)
        elif any(path.parent.glob("*/*.safetensors")) and not path.exists():  # another worker may be ahead of this one
            record = cls(settings=_earlier_settings(state, plan), adopted=True)
        else:
            record = cls(settings=settings, secret=secrets.token_hex(32) if strict else "")
        differing = [key for key in {**settings, **record.settings} if settings.get(key) != record.settings.get(key)]
        if differing:
            raise Refusal(f"this site holds state of this run id that was made under another {differing[0]}")
        if not path.exists():
            record.save(state, plan)
        return record

    def having_told(self, terms: dict[str, Any] | None, state: Path, plan: Plan) -> Self:
        """Return the record after a greeting, and save it if it has changed."""
        record = replace(self, told=terms)
        if record != self:
            record.save(state, plan)
        return record

    def save(self, state: Path, plan: Plan) -> None:
        content = json.dumps({"format": RECORD_FORMAT, **asdict(self)}).encode()
        write_atomic(_path(state, plan), content, mode=PRIVATE if self.secret else 0o666)

    @classmethod
    def _read(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("format") > RECORD_FORMAT:
                raise UsageError(f"{path} is from a newer Umbel. Upgrade Umbel to open it.")
            return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None


def _path(state: Path, plan: Plan) -> Path:
    return state / "runs" / plan.run / "run.json"


def _binding(plan: dict[str, Any]) -> dict[str, Any]:
    keys = dotted({section: plan.get(section, {}) for section in _BINDING})
    return {key: value for key, value in keys.items() if not is_path_key(key.rpartition(".")[2])}


def _earlier_settings(state: Path, plan: Plan) -> dict[str, Any]:
    """Return the settings of the plans that an earlier Umbel stored for this run id, if they leave no doubt."""
    stored = (json.loads(path.read_bytes()) for path in (state / "plans").glob("*.json"))
    found = [_binding(each) for each in stored if each["run"] == plan.run]
    if not found and not privacy_of(plan).noise_at_site:  # its replies claim no noise, so no residual can void one
        return _binding(plan.model_dump(mode="json"))
    if not found or any(each != found[0] for each in found):
        raise Refusal("this site holds state of this run id, and can't tell which settings it was made under")
    return found[0]
