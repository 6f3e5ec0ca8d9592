"""Upgrading a site's own files: its site.toml, its record of a run, its approvals and its audit log."""

import json
from collections.abc import Mapping
from typing import Any

from umbel.common.storage.migrations.experiments import upgrade_flat_settings

_IN_A_RUN_RECORD = ("privacy.", "algorithm.", "secure_aggregation.")


def upgrade_site_file(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade the contents of a site's settings file, site.toml, to format 2.

    Format 1's template set `policy.unit`, whom differential privacy protects, without the operator choosing it. So such
    a site keeps its old policy for the runs that it has already joined, and joins no new run.
    """
    policy = stored.get("policy", {})
    if stored.get("format") != 1 or not isinstance(policy, Mapping):
        return dict(stored)
    policy = {"unit": "none", "approval": False, **policy, "stored_runs_only": True}
    if isinstance(policy.get("figures"), list):  # the text of an error never leaves now
        policy["figures"] = [figure for figure in policy["figures"] if figure != "errors"]
    return {**stored, "format": 2, "policy": policy}


def upgrade_run_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a site's runs/RUN/run.json in format 2. Format 1 didn't record how the site read its data."""
    if stored["format"] != 1:
        return dict(stored)
    settings = upgrade_flat_settings(stored["settings"])
    kept = {
        key: value for key, value in settings.items() if key in stored["settings"] or key.startswith(_IN_A_RUN_RECORD)
    }
    return {"format": 2, "settings": kept, "secret": stored["secret"], "reading": None}


def upgrade_approval(stored: bytes) -> dict[str, Any]:
    """Upgrade a site operator's stored approval of a run, or a request for one, to format 2.

    Format 1 held only the run's settings, and no list of the data's columns.
    """
    table = json.loads(stored)
    if "plan" in table:
        return table
    return {"format": 2, "plan": stored.decode(), "columns": None}


def upgrade_audit_line(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a line of a site's log of sent messages, sent.jsonl, by filling in the two fields that old lines lack.

    `masked` says whether secure aggregation hid the message, and `voids` why it broke the privacy guarantee, if it did.
    """
    if stored["action"] == "train":
        voids = "bare" if stored["status"] == "ok" and not stored["noised"] else ""
    else:
        held_out = any(stored["action"] == "adapt" or name.startswith("val_") for name in stored["figures"])
        voids = "scores" if held_out else ""
    return {"masked": False, "voids": voids, **stored}
