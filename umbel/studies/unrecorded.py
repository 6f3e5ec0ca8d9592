"""Checks before reusing a stored run that lacks origin.json, the record of its settings, code and data.

The code and the data of such a run are unknown, so the run can only be reused under exactly its own settings.
"""

from pathlib import Path

from umbel.common.config.overrides import dotted
from umbel.common.config.schema import Config
from umbel.common.config.settings import parse
from umbel.common.errors import UsageError
from umbel.common.storage.migrations.experiments import upgrade_config
from umbel.common.storage.run_status import read_json
from umbel.experiment import load_experiment
from umbel.studies.jobs import Job, first_difference


def require_same_run(job: Job) -> None:
    """Raise if a stored run lacks origin.json, the record of its inputs, and has other settings than `job` asks for."""
    if not job.has_begun() or job.origin().get("settings"):
        return
    before = dotted(job.run.config().table())
    now = dotted(load_experiment(job.source, job.changes).config.table())
    filled_in = {"from_data", "site_keys", "conventions", "task.accept"}
    filled_in |= {"clients.bins", "task.test_share"} - set(now)
    if before["clients.split"] == "by-seed":  # a migration has written these keys, and the run goes on with them
        filled_in |= {"clients.split", "task.subfolders", "task.other_classes"}
    if key := first_difference(before | dict.fromkeys(filled_in), now | dict.fromkeys(filled_in)):
        raise UsageError(f"{job.path} was run with another {key}. Choose another --out.", code="other-experiment")


def require_same_comparison(root: Path, asked: Config) -> None:
    """Raise if the output folder of `umbel compare` holds an experiment.json with other settings than `asked`."""
    if stored := read_json(root / "experiment.json"):
        before = upgrade_config(stored, begun=False) | {"task": stored["task"], "site_keys": asked.site_keys}
        if parse(Config, before).table() != asked.table():
            raise UsageError(
                f"{root} holds the comparison of another experiment. Choose another --out.", code="other-experiment"
            )
